{{- if .Values.serviceMonitor.enabled }}
{{- $scheme := dict "scheme" (include "recall-monitor.getScheme" .) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "recall-monitor.getMetadata" (list . .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "recall-monitor.getSelectorLabels" . | nindent 6 }}
  endpoints:
    - {{ mergeOverwrite (include "recall-monitor.getDefaultEndpoint" . | fromYaml) $scheme .Values.serviceMonitor.endpoint | toJson }}
{{- end }}

{{/* The rules expect this job, and replicas that differ only in `instance`, so that they page once. */}}
{{- define "recall-monitor.getDefaultEndpoint" -}}
port: web
honorLabels: true
relabelings:
  - {action: replace, targetLabel: job, replacement: recall-monitor}
  - {action: replace, targetLabel: instance, sourceLabels: [namespace, pod], separator: /}
  - {action: labeldrop, regex: pod|container|endpoint|service}
{{- end }}
