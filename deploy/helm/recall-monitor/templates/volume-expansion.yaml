{{- /* Helm cannot patch the claims, which the StatefulSet created. Only a revision that must expand one has this Job. */}}
{{- $claimNames := include "recall-monitor.listUndersizedClaims" . | fromJsonArray }}
{{- if $claimNames }}
{{- $name := include "recall-monitor.getExpansionName" . }}
{{- $metadata := include "recall-monitor.getMetadata" (list . dict) | fromYaml | merge (dict "name" $name) | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ $metadata }}
rules:
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    resourceNames: {{ toJson $claimNames }}
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{ $metadata }}
spec:
  backoffLimit: 6 # about 10 minutes, in which a new replica's claim is created and bound
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: expand-volumes
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -c, {{ .Files.Get "files/expand_volumes.py" | toJson }}]
          args: {{ concat (list "/var/run/secrets/kubernetes.io/serviceaccount" .Values.persistence.size) $claimNames | toJson }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
