# The in-memory driver. It attaches nothing real, and runs on no node. Replace REGISTRY.
attacher:
  image: REGISTRY/csi-attacher:0.1.0

driver:
  name: mock.csi.example.com
  image: REGISTRY/mock-driver:0.1.0
  args: ["--endpoint=$(CSI_ENDPOINT)", "--publish-ms=500"]

csiDriver:
  create: true
