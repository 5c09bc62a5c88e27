{{- if .Values.csiDriver.create -}}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ quote .Values.driver.name }}
  labels: {{- include "csi-attacher.labels" . | nindent 4 }}
spec: {{- .Values.csiDriver.spec | default dict | toYaml | nindent 2 }}
{{- end }}
