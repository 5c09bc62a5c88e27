apiVersion: v2
name: csi-attacher-lib
description: The csi-attacher container and its RBAC rules, for a driver's own chart
type: library
version: 0.1.0
