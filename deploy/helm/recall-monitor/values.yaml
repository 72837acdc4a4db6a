image:
  repository: recall-monitor # build deploy/Dockerfile and push it to your registry
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The text of the config file: --set-file config=config.yaml. It goes in a ConfigMap, so write secrets as ${NAME}.
config: |
  sources:
    warehouse:
      url: ${DATABASE_URL}
  models:
    my-model:
      source: warehouse
      predictions: {table: predictions, time: scored_at, score: score}
      outcomes: {label: label, time: labelled_at}

existingSecret: "" # the name of an existing Secret whose keys become variables for ${NAME}
secretEnv: {} # or the variables themselves, for a Secret that the chart creates
extraVolumes: [] # for password_file and TLS files
extraVolumeMounts: []

replicas: 1 # 2 for high availability; each replica has its own state store

persistence:
  size: 5Gi # an upgrade expands the volumes to a larger size, and never shrinks them
  storageClass: "" # default: the cluster's; fixed after the install

resources:
  requests: {cpu: 100m, memory: 384Mi}
  limits: {memory: 2Gi}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {} # default: replicas prefer different nodes

serviceMonitor:
  enabled: false
  labels: {} # what your Prometheus selects on, such as {release: kube-prometheus-stack}
  endpoint: # merged into the endpoint; add basicAuth and tlsConfig here
    interval: 30s

prometheusRule:
  enabled: false
  labels: {}

dashboards:
  enabled: false # a ConfigMap for Grafana's dashboard sidecar
  labels: {grafana_dashboard: "1"}
