{{/* The sidecar, as one item of a pod's `containers`. It runs under the pod's uid, as the driver must. */}}
{{- define "csi-attacher-lib.container" -}}
{{- $known := list "image" "socket" "socketVolume" "port" "args" "env" "resources" }}
{{- include "csi-attacher-lib.checkKeys" (dict "template" "container" "given" . "known" $known) }}
{{- $socket := .socket | default "/csi/csi.sock" }}
{{- if or (not (isAbs $socket)) (eq (dir $socket) "/") }}
{{- fail (printf "csi-attacher-lib.container: socket must be a path like /csi/csi.sock, not %q" $socket) }}
{{- end }}
{{- $port := .port | default 9810 | int }}
{{- if or (lt $port 1) (gt $port 65535) }}
{{- fail (printf "csi-attacher-lib.container: port must be from 1 to 65535, not %v" .port) }}
{{- end }}
{{- $resources := dict "requests" (dict "cpu" "100m" "memory" "32Mi") "limits" (dict "memory" "128Mi") -}}
- name: csi-attacher
  image: {{ required "csi-attacher-lib.container: image is required" .image | quote }}
  args:
    - {{ printf "--csi-address=%s" $socket | quote }}
    - "--http-endpoint=:{{ $port }}"
    - "--leader-election"
    {{- range .args }}
    - {{ toString . | toJson }}
    {{- end }}
  {{- with .env }}
  env: {{- toYaml . | nindent 4 }}
  {{- end }}
  ports:
    - name: attacher-http
      containerPort: {{ $port }}
  livenessProbe:
    httpGet: {path: /healthz, port: attacher-http}
    timeoutSeconds: 10
    failureThreshold: 6
  readinessProbe:
    httpGet: {path: /readyz, port: attacher-http}
    timeoutSeconds: 10
  resources: {{- .resources | default $resources | toYaml | nindent 4 }}
  securityContext: {{- include "csi-attacher-lib.securityContext" . | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    - name: {{ .socketVolume | default "socket-dir" | quote }}
      mountPath: {{ dir $socket | quote }}
{{- end }}

{{/* Internal. What the restricted Pod Security level asks of a container, and a read-only root. */}}
{{- define "csi-attacher-lib.securityContext" -}}
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
readOnlyRootFilesystem: true
seccompProfile:
  type: RuntimeDefault
{{- end }}
