{{- $name := include "recall-monitor.getName" . }}
{{- $scheme := include "recall-monitor.getScheme" . | upper }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "recall-monitor.getMetadata" (list . dict) | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.replicas }}
  # With OrderedReady, a pod that cannot start on an invalid config would block the upgrade that fixes it.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "recall-monitor.getSelectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "recall-monitor.getSelectorLabels" . | nindent 8 }}
      annotations:
        checksum/config: {{ list .Values.config .Values.secretEnv | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- range $key := list "serviceAccountName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "recall-monitor.getSelectorLabels" . | nindent 20 }}
      {{- end }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: recall-monitor
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, -c, /var/lib/recall-monitor/config.yaml, --listen, "0.0.0.0:9788"]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          {{- if or .Values.existingSecret .Values.secretEnv }}
          envFrom:
            {{- with .Values.existingSecret }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
            {{- if .Values.secretEnv }}
            - secretRef: {name: {{ $name }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: web, containerPort: 9788}
          startupProbe:
            httpGet: {path: /-/healthy, port: web, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /-/healthy, port: web, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /-/ready, port: web, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/recall-monitor}
            # Inside the volume, because the state store defaults to the config's directory.
            - {name: config, mountPath: /var/lib/recall-monitor/config.yaml, subPath: config.yaml, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ include "recall-monitor.getTemplateSize" . | quote }}}
