# For a dockerd with no bridge: every part on the host's own network, and on its loopback only.
#   docker compose -f docker-compose.yml -f deploy/host-network.yml ...

x-host: &host
  network_mode: host
  extra_hosts: ["postgres:127.0.0.1", "minio:127.0.0.1", "temporal:127.0.0.1"]

services:
  postgres:
    <<: *host
    command: [postgres, -c, max_connections=300, -c, listen_addresses=127.0.0.1]
  minio:
    <<: *host
    environment:
      MINIO_ADDRESS: 127.0.0.1:${MINIO_PORT:-9000}
  temporal:
    <<: *host
    ports: !reset []
    environment:
      BIND: 127.0.0.1
  setup: *host
  api:
    <<: *host
    ports: !reset []
    environment:
      MIDWATCH_LISTEN: 127.0.0.1:${API_PORT:-8420}
  worker:
    <<: *host
    ports: !reset []
    environment:
      MIDWATCH_METRICS_LISTEN: 127.0.0.1:${WORKER_PORT:-8421}
