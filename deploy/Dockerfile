# From the repository's root: docker build -f deploy/Dockerfile -t recall-monitor:0.2.0 .
FROM python:3.11-slim AS build
ARG EXTRAS=postgres,mysql,trino,clickhouse,apprise
WORKDIR /src
COPY pyproject.toml README.md ./
COPY docs/runbook.md docs/
COPY migrations migrations/
COPY monitor monitor/
RUN python -m venv /opt/recall-monitor && /opt/recall-monitor/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.11-slim
RUN groupadd --gid 10001 recall-monitor \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/recall-monitor --no-create-home recall-monitor \
    && install -d -o 10001 -g 0 -m 770 /var/lib/recall-monitor
COPY --from=build /opt/recall-monitor /opt/recall-monitor
# The arrays are small: one BLAS thread per node core would only consume the CPU limit.
ENV PATH=/opt/recall-monitor/bin:$PATH OPENBLAS_NUM_THREADS=1
USER 10001:10001
# Mount the config here as config.yaml. The state store defaults to the config's directory, which is the volume.
WORKDIR /var/lib/recall-monitor
VOLUME /var/lib/recall-monitor
EXPOSE 9788
# A TCP connect check, so that it also works with TLS.
HEALTHCHECK CMD ["python", "-c", "import socket; socket.create_connection(('127.0.0.1', 9788), 5)"]
ENTRYPOINT ["recall-monitor"]
CMD ["run", "-c", "/var/lib/recall-monitor/config.yaml", "--listen", "0.0.0.0:9788"]
