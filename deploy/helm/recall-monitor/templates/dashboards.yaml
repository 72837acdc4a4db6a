{{- if .Values.dashboards.enabled }}
{{- $metadata := include "recall-monitor.getMetadata" (list . .Values.dashboards.labels) | fromYaml }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- set $metadata "name" (printf "%s-dashboards" $metadata.name) | toYaml | nindent 2 }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  recall-monitor-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
