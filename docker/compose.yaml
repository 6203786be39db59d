# A fleet on one machine, for a trial: docker compose -f docker/compose.yaml up --build
# The passwords are no secret, so the ports listen on loopback only.
name: warmbatch

x-fleet: &fleet
  WARMBATCH_STORE: s3://batches/store
  WARMBATCH_BROKER: redis://:trial-password@redis:6379/0
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: trial
  AWS_SECRET_ACCESS_KEY: trial-password
  AWS_EC2_METADATA_DISABLED: "true"

x-services: &services
  image: warmbatch-services
  build: {context: .., dockerfile: docker/services.Dockerfile}
  environment: *fleet
  depends_on: [redis, s3]

services:
  redis:
    image: valkey/valkey:9.1.0
    command: [valkey-server, --requirepass, trial-password, --save, ""]
    ports: ["127.0.0.1:6379:6379"]

  s3:
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    entrypoint: [sh, -c, mkdir -p /data/batches && exec minio server /data]
    environment:
      MINIO_ROOT_USER: trial
      MINIO_ROOT_PASSWORD: trial-password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["s3:/data"]

  controller:
    <<: *services
    command: [controller]
    restart: unless-stopped

  # The status page is at http://127.0.0.1:8000/
  api:
    <<: *services
    command: [serve, --host=0.0.0.0, "--model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment:
      <<: *fleet
      WARMBATCH_API_KEY: ${WARMBATCH_API_KEY:-trial-key}
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped

  worker:
    image: warmbatch-cpu
    build: {context: .., dockerfile: docker/worker.Dockerfile}
    command: [worker, "--model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment: *fleet
    depends_on: [redis, s3]
    volumes: ["models:/cache"]
    stop_grace_period: 30s
    restart: unless-stopped

  # docker compose -f docker/compose.yaml run --rm client submit /examples/batch.jsonl --wait
  client:
    <<: *services
    profiles: [client]
    volumes: ["../examples:/examples:ro"]

volumes:
  models:
  s3:
