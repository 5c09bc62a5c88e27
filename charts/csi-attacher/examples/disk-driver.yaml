# The disk driver, with csi-provisioner, a node DaemonSet and a StorageClass, for the namespace kube-system.
# Replace REGISTRY, and BACKEND with loop, ebs or gce. The first two also need their own file of values.
attacher:
  image: REGISTRY/csi-attacher:0.1.0
  args: [--timeout=2m]

driver:
  name: &driver disk.csi.example.com
  image: &image REGISTRY/disk-driver:0.1.0
  args: [--backend=BACKEND, --mode=controller]

sidecars:
  - name: csi-provisioner
    image: registry.k8s.io/sig-storage/csi-provisioner:v5.3.0
    args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=2m, --default-fstype=ext4]

rbac:
  # For csi-provisioner.
  clusterRules:
    - {apiGroups: [""], resources: [persistentvolumes], verbs: [create, delete]}
    - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
    - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, list, watch]}
  namespaceRules:
    - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [disk-csi-example-com], verbs: [get, update]}

csiDriver:
  create: true

extraObjects:
  - apiVersion: storage.k8s.io/v1
    kind: StorageClass
    metadata: {name: disk-driver}
    provisioner: *driver
    volumeBindingMode: WaitForFirstConsumer

  - apiVersion: v1
    kind: ServiceAccount
    metadata: {name: disk-driver-node, namespace: kube-system}

  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: disk-driver-node}
    rules:
      - {apiGroups: [""], resources: [nodes], verbs: [get]}

  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: disk-driver-node}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: disk-driver-node}
    subjects:
      - {kind: ServiceAccount, name: disk-driver-node, namespace: kube-system}

  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: disk-driver-node, namespace: kube-system}
    spec:
      selector:
        matchLabels: {app.kubernetes.io/name: disk-driver-node}
      template:
        metadata:
          labels: {app.kubernetes.io/name: disk-driver-node}
        spec:
          serviceAccountName: disk-driver-node
          priorityClassName: system-node-critical
          nodeSelector: {kubernetes.io/os: linux}
          tolerations:
            - operator: Exists
          containers:
            - name: driver
              image: *image
              args: [--backend=BACKEND, --mode=node, --node-name=$(NODE_NAME)]
              env:
                - name: NODE_NAME
                  valueFrom:
                    fieldRef: {fieldPath: spec.nodeName}
              securityContext: {privileged: true}
              volumeMounts:
                - {name: socket-dir, mountPath: /csi}
                - {name: dev, mountPath: /dev}
                - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
                - {name: state, mountPath: /var/lib/disk-driver}
            - name: registrar
              image: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.14.0
              args:
                - --csi-address=/csi/csi.sock
                - --kubelet-registration-path=/var/lib/kubelet/plugins/disk.csi.example.com/csi.sock
              volumeMounts:
                - {name: socket-dir, mountPath: /csi}
                - {name: registration, mountPath: /registration}
          volumes:
            - name: socket-dir
              hostPath: {path: /var/lib/kubelet/plugins/disk.csi.example.com, type: DirectoryOrCreate}
            - name: registration
              hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
            - name: dev
              hostPath: {path: /dev, type: Directory}
            - name: kubelet
              hostPath: {path: /var/lib/kubelet, type: Directory}
            - name: state
              hostPath: {path: /var/lib/disk-driver, type: DirectoryOrCreate}
