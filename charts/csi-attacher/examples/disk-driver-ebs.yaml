# After disk-driver.yaml. Set your region, and give the credentials, for example by serviceAccount.annotations.
driver:
  env:
    - {name: AWS_REGION, value: us-east-1}

rbac:
  # Helm replaces a list, so this repeats disk-driver.yaml's. It adds `patch`, to taint a node with a stuck volume.
  clusterRules:
    - {apiGroups: [""], resources: [persistentvolumes], verbs: [create, delete]}
    - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
    - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, list, watch]}
