{{- if gt (int .Values.replicas) 1 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "csi-attacher.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # A broken driver must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "csi-attacher.selector" . | nindent 6 }}
{{- end }}
