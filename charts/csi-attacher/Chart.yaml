apiVersion: v2
name: csi-attacher
description: A CSI driver's controller, with the csi-attacher sidecar beside it
type: application
version: 0.1.0
appVersion: "0.1.0"
# The driver runs as a restartable init container, which is on by default from 1.29.
kubeVersion: ">=1.29.0-0"
dependencies:
  - name: csi-attacher-lib
    version: 0.1.0
