{{/* Internal. Fails on a key of .given that is not in .known, so that a typo is an error. */}}
{{- define "csi-attacher-lib.checkKeys" -}}
{{- range $key, $_ := .given }}
{{- if not (has $key $.known) }}
{{- fail (printf "csi-attacher-lib.%s: unknown key %q; the keys are: %s" $.template $key (join ", " $.known)) }}
{{- end }}
{{- end }}
{{- end }}
