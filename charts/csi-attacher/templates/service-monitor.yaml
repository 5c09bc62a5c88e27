{{- if .Values.monitoring.serviceMonitor -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "csi-attacher.serviceName" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "csi-attacher.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A replica that is not ready has the metrics that say why.
  publishNotReadyAddresses: true
  selector: {{- include "csi-attacher.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 9810
      targetPort: attacher-http
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "csi-attacher.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "csi-attacher.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
{{- end }}
