apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "recall-monitor.getMetadata" (list . dict) | nindent 2 }}
data:
  config.yaml: {{ toJson .Values.config }}
{{- if .Values.secretEnv }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "recall-monitor.getMetadata" (list . dict) | nindent 2 }}
data:
  {{- range $name, $value := .Values.secretEnv }}
  {{ quote $name }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
