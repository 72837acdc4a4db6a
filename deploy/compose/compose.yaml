# The whole demo: docker compose -f deploy/compose/compose.yaml up --build
# It has no authentication, so every port is bound to loopback and the database publishes no port.
name: recall-monitor

x-ours: &ours
  build: {context: ../.., dockerfile: deploy/Dockerfile}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-database: &database postgresql://demo:demo@postgres/demo

services:
  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment: {POSTGRES_USER: demo, POSTGRES_PASSWORD: demo, POSTGRES_DB: demo}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP: the temporary server that initialises the database listens only on the Unix socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, demo]
      interval: 2s
      retries: 60

  history:
    <<: *ours
    command: [demo, --once, --feed, *database]
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  traffic:
    <<: *ours
    restart: unless-stopped
    command: [demo, --feed, *database]
    healthcheck: {disable: true}
    depends_on:
      history: {condition: service_completed_successfully}

  recall-monitor:
    <<: *ours
    restart: unless-stopped
    environment: {DEMO_DATABASE_URL: *database, TMPDIR: /var/lib/recall-monitor}
    ports: ["127.0.0.1:9788:9788"]
    volumes:
      - state:/var/lib/recall-monitor
      - ./config.yaml:/var/lib/recall-monitor/config.yaml:ro
    depends_on:
      history: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - prometheus:/prometheus
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/rules.yml:/etc/prometheus/rules.yml:ro

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro"]

  grafana:
    image: grafana/grafana:12.4.10
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/recall-monitor/model.json
    volumes:
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/dashboards:/etc/grafana/dashboards/recall-monitor:ro

volumes:
  postgres:
  prometheus:
  state:
