{{/* Short enough for the revision hash that a StatefulSet adds to a label. */}}
{{- define "recall-monitor.getName" -}}
{{- ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "recall-monitor.getSelectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The argument is a list of the root context and a dict of extra labels. */}}
{{- define "recall-monitor.getMetadata" -}}
{{- $root := first . -}}
name: {{ include "recall-monitor.getName" $root }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "recall-monitor.getSelectorLabels" $root | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- with last . }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "recall-monitor.getScheme" -}}
{{- if ((fromYaml .Values.config).server).tls }}https{{ else }}http{{ end -}}
{{- end }}

{{/* Converts a Kubernetes quantity, such as 5Gi, to bytes. */}}
{{- define "recall-monitor.parseQuantity" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18 "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "Ei" 0x1p60 -}}
{{- $unit := regexFind "[A-Za-z]*$" . -}}
{{- if not (hasKey $units $unit) -}}
{{- fail (printf "persistence.size: %q is not a Kubernetes quantity; write it as in 5Gi" .) -}}
{{- end -}}
{{- mulf (trimSuffix $unit .) (get $units $unit) -}}
{{- end }}

{{/* The storage request for volumeClaimTemplates. They are immutable, so an existing StatefulSet keeps its own. */}}
{{- define "recall-monitor.getTemplateSize" -}}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (include "recall-monitor.getName" .) -}}
{{- $spec := (first .spec.volumeClaimTemplates).spec -}}
{{- $storageClass := $spec.storageClassName | default "" -}}
{{- if ne $storageClass ($.Values.persistence.storageClass | default "") -}}
{{- fail (printf "persistence.storageClass: an existing volume cannot change its class; set it back to %q" $storageClass) -}}
{{- end -}}
{{- $spec.resources.requests.storage -}}
{{- else -}}
{{- .Values.persistence.size -}}
{{- end -}}
{{- end }}

{{/* A JSON list of the claims that are smaller than persistence.size, or that the StatefulSet will create smaller. */}}
{{- define "recall-monitor.listUndersizedClaims" -}}
{{- $requestedBytes := include "recall-monitor.parseQuantity" .Values.persistence.size | float64 -}}
{{- $templateSize := include "recall-monitor.getTemplateSize" . -}}
{{- $claimNames := list -}}
{{- range $ordinal := until (int .Values.replicas) -}}
{{- $claimName := printf "state-%s-%d" (include "recall-monitor.getName" $) $ordinal -}}
{{- $size := lookup "v1" "PersistentVolumeClaim" $.Release.Namespace $claimName | dig "spec" "resources" "requests" "storage" $templateSize -}}
{{- if lt (include "recall-monitor.parseQuantity" $size | float64) $requestedBytes -}}
{{- $claimNames = append $claimNames $claimName -}}
{{- end -}}
{{- end -}}
{{- toJson $claimNames -}}
{{- end }}

{{/* A Job is immutable, so each revision has its own. */}}
{{- define "recall-monitor.getExpansionName" -}}
{{- printf "%s-expand-%d" (include "recall-monitor.getName" . | trunc 50 | trimSuffix "-") .Release.Revision -}}
{{- end }}
