apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# Nothing answers there, and no pod asks. With none, each pod draws a warning.
clusterDNS: [10.96.0.1]
resolvConf: ""
makeIPTablesUtilChains: false
# A move waits twice for a node's status, which is 10 s apart by default.
nodeStatusUpdateFrequency: 3s
nodeStatusReportFrequency: 1m
nodeLeaseDurationSeconds: 20
