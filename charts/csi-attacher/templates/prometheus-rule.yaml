{{- if .Values.monitoring.prometheusRule }}
{{- $ours := printf "{namespace=%q,job=%q}" .Release.Namespace (include "csi-attacher.serviceName" .) }}
{{- $driver := .Values.driver.name }}
{{- $labels := printf "namespace: %q, driver: %q" .Release.Namespace $driver -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "csi-attacher.monitoringMetadata" . | nindent 2 }}
spec:
  groups:
    - name: csi-attacher
      rules:
        - alert: CSIAttacherNoLeader
          # absent() also covers the case that nothing is scraped.
          expr: absent(csi_attacher_leader{{ $ours }} == 1)
          for: 3m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: No attacher leads, or none is scraped.
            description: Run `csi-attacher status --driver {{ $driver }}`.
        - alert: CSIAttacherStuck
          expr: max by (direction) (csi_attacher_oldest_wait_seconds{{ $ours }}) > 300
          for: 1m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: A volume has waited over 5 minutes to {{ "{{ $labels.direction }}" }}.
            description: Run `csi-attacher status --driver {{ $driver }}`.
        - alert: CSIAttacherDriverAway
          expr: min by (pod) (csi_attacher_driver_ready{{ $ours }}) == 0
          for: 5m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: The driver in {{ "{{ $labels.pod }}" }} does not answer.
            description: Read the log of that pod's driver container.
        - alert: CSIAttacherHeldByFlag
          expr: max by (flag) (csi_attacher_flag_bottleneck{{ $ours }}) == 1
          for: 15m
          labels: {severity: info, {{ $labels }}}
          annotations:
            summary: Work waits for the cap set by --{{ "{{ $labels.flag }}" }}.
            description: Raise or drop the flag, unless it protects something.
        - alert: CSIAttacherDrift
          expr: sum(increase(csi_attacher_drift_repairs_total{{ $ours }}[1h])) > 0
          labels: {severity: info, {{ $labels }}}
          annotations:
            summary: The driver did not list an attached volume, so it was published again.
            description: Find the volume in the Events with reason DriftRepaired.
{{- end }}
