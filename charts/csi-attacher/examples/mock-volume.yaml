# For kubectl, not Helm: asks the mock driver to attach a volume to an imaginary node.
apiVersion: storage.k8s.io/v1
kind: CSINode
metadata:
  name: mock-node
spec:
  drivers:
    - {name: mock.csi.example.com, nodeID: mock-node}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: mock-volume
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  storageClassName: mock
  csi: {driver: mock.csi.example.com, volumeHandle: mock-volume}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttachment
metadata:
  name: mock-volume
spec:
  attacher: mock.csi.example.com
  nodeName: mock-node
  source: {persistentVolumeName: mock-volume}
