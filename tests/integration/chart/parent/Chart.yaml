apiVersion: v2
name: parent
description: A driver that owns its pod, and takes the sidecar from the library chart
version: 0.1.0
dependencies:
  - name: csi-attacher-lib
    version: 0.1.0
    repository: file://../../../../charts/csi-attacher/charts/csi-attacher-lib
