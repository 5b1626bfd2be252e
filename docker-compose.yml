# Midwatch on PostgreSQL, with each part in its own container. docs/operations.md has the steps.
name: midwatch

x-health: &health
  interval: 5s
  timeout: 10s
  retries: 24

x-settings: &settings
  MIDWATCH_DATABASE_URL: postgresql://midwatch:${POSTGRES_PASSWORD:?put one in .env}@postgres:${POSTGRES_PORT:-5432}/midwatch
  MIDWATCH_S3_URL: http://minio:${MINIO_PORT:-9000}
  MIDWATCH_S3_ACCESS_KEY: ${MINIO_USER:?put a random one in .env}
  MIDWATCH_S3_SECRET_KEY: ${MINIO_PASSWORD:?put one in .env}
  MIDWATCH_TEMPORAL_ADDRESS: temporal:${TEMPORAL_PORT:-7233}
  MIDWATCH_TEMPORAL_UI_URL: http://127.0.0.1:${TEMPORAL_UI_PORT:-8233}
  MIDWATCH_PUBLIC_URL: ${MIDWATCH_PUBLIC_URL:-http://127.0.0.1:${API_PORT:-8420}}

x-midwatch: &midwatch
  image: ${MIDWATCH_IMAGE:-localhost/midwatch:0.1.0}
  build: {context: ., dockerfile: deploy/Dockerfile, target: midwatch}
  env_file: [{path: midwatch.env, required: false}]  # Any other MIDWATCH_ settings.
  depends_on:
    postgres: {condition: service_healthy}
    minio: {condition: service_healthy}
    temporal: {condition: service_healthy}

services:
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17.6-bookworm}
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: midwatch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put one in .env}
      PGPORT: ${POSTGRES_PORT:-5432}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --username=midwatch]
    restart: unless-stopped

  minio:
    image: ${MINIO_IMAGE:-localhost/midwatch-minio:2025.01.20}
    build: {context: ., dockerfile: deploy/Dockerfile, target: minio}
    entrypoint: [minio, server, --quiet, --certs-dir=/tmp/certs, /data]
    environment:
      MINIO_ADDRESS: :${MINIO_PORT:-9000}
      MINIO_ROOT_USER: ${MINIO_USER:?put a random one in .env}
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?put one in .env}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["minio:/data"]
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, "http://127.0.0.1:${MINIO_PORT:-9000}/minio/health/cluster"]
    restart: unless-stopped

  temporal:
    image: ${TEMPORAL_IMAGE:-localhost/midwatch-temporal:1.7.0}
    build: {context: ., dockerfile: deploy/Dockerfile, target: temporal}
    init: true
    entrypoint: [sh, -c]
    command:
      - |
        until temporal operator namespace update -n default --retention 720h; do sleep 1; done &
        exec temporal server start-dev --db-filename /data/temporal.db --log-level warn \
          --ip "$$BIND" --port ${TEMPORAL_PORT:-7233} --ui-port ${TEMPORAL_UI_PORT:-8233} \
          --sqlite-pragma journal_mode=wal --sqlite-pragma synchronous=full \
          --sqlite-pragma cache_size=-32000 --sqlite-pragma wal_autocheckpoint=8000 \
          --sqlite-pragma temp_store=memory \
          --search-attribute MidwatchTenant=Keyword --search-attribute MidwatchTask=Keyword \
          --search-attribute MidwatchPipeline=Keyword \
          --dynamic-config-value system.forceSearchAttributesCacheRefreshOnRead=false \
          --dynamic-config-value history.transferProcessorMaxPollRPS=1000 \
          --dynamic-config-value system.enableActivityEagerExecution=true
    environment:
      BIND: 0.0.0.0
      TEMPORAL_ADDRESS: 127.0.0.1:${TEMPORAL_PORT:-7233}
    ports: ["127.0.0.1:${TEMPORAL_UI_PORT:-8233}:${TEMPORAL_UI_PORT:-8233}"]
    volumes: ["temporal:/data"]
    healthcheck:
      <<: *health
      test: [CMD, temporal, operator, namespace, describe, --namespace=default]
    restart: unless-stopped

  # `docker compose run --rm setup`, once. This way the operator key is in no container's log.
  setup:
    <<: *midwatch
    profiles: [setup]
    entrypoint: [midwatch, setup]
    environment: *settings
    volumes: ["keys:/keys"]

  api:
    <<: *midwatch
    command: [serve]
    environment:
      <<: *settings
      MIDWATCH_LISTEN: 0.0.0.0:${API_PORT:-8420}
    ports: ["127.0.0.1:${API_PORT:-8420}:${API_PORT:-8420}"]
    volumes: ["keys:/keys:ro"]
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, "http://127.0.0.1:${API_PORT:-8420}/readyz"]
    restart: unless-stopped

  worker:
    <<: *midwatch
    command: [worker]
    user: root  # For the socket of the dockerd that runs the sandboxes.
    environment:
      <<: *settings
      MIDWATCH_METRICS_LISTEN: 0.0.0.0:${WORKER_PORT:-8421}
      MIDWATCH_SOCKET_FOLDER: &sockets ${SOCKET_FOLDER:-/var/lib/midwatch}
    ports: ["127.0.0.1:${WORKER_PORT:-8421}:${WORKER_PORT:-8421}"]
    volumes:
      - keys:/keys:ro
      - worker:/data  # The host's persistent id.
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # dockerd finds the sockets and trace.json here by path, so it is the same on both sides.
      - {type: bind, source: *sockets, target: *sockets, bind: {create_host_path: true}}
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, "http://127.0.0.1:${WORKER_PORT:-8421}/readyz"]
      start_period: 10m  # The first start builds the sandbox image.
    stop_grace_period: 45s
    restart: unless-stopped

volumes:
  postgres:
  minio:
  temporal:
  keys:
  worker:
