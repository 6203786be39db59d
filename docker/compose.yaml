# A fleet on one machine, for a trial: docker compose -f docker/compose.yaml up --build
# The API key and the password of Redis and S3 are made at the first start, and the service `secrets` shows the key.
name: warmbatch

x-fleet: &fleet
  WARMBATCH_STORE: s3://batches/store
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: trial
  AWS_EC2_METADATA_DISABLED: "true"

x-with-secrets: &with-secrets
  volumes: ["secrets:/secrets:ro"]
  depends_on: {secrets: &made {condition: service_completed_successfully}}

x-warmbatch: &warmbatch
  <<: *with-secrets
  entrypoint: [sh, -c, '. /secrets/env && exec warmbatch "$$@"', warmbatch]
  environment: *fleet
  depends_on: {secrets: *made, redis: {condition: service_started}, s3: {condition: service_started}}

x-services: &services
  <<: *warmbatch
  image: warmbatch-services
  build: {context: .., dockerfile: docker/services.Dockerfile}

services:
  secrets:
    image: valkey/valkey:9.1.0
    entrypoint:
      - sh
      - -ec
      - |
        cd /secrets
        if [ ! -e env ]; then
          random() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }
          password=$$(random)
          printf 'requirepass %s\nsave ""\n' "$$password" > redis.conf
          cat > draft <<END
        export WARMBATCH_BROKER=redis://:$$password@redis:6379/0
        export AWS_SECRET_ACCESS_KEY=$$password MINIO_ROOT_PASSWORD=$$password
        export WARMBATCH_API_KEY="\$${WARMBATCH_API_KEY:-$$(random)}"
        END
          mv draft env
        fi
        . ./env
        echo "Unless you have set your own, WARMBATCH_API_KEY=$$WARMBATCH_API_KEY"
    volumes: ["secrets:/secrets"]

  redis:
    <<: *with-secrets
    image: valkey/valkey:9.1.0
    command: [valkey-server, /secrets/redis.conf]
    ports: ["127.0.0.1:6379:6379"]

  s3:
    <<: *with-secrets
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    entrypoint: [sh, -c, . /secrets/env && mkdir -p /data/batches && exec minio server /data]
    environment:
      MINIO_ROOT_USER: trial
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["s3:/data", "secrets:/secrets:ro"]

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
      WARMBATCH_API_KEY: ${WARMBATCH_API_KEY:-}
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped

  worker:
    <<: *warmbatch
    image: warmbatch-cpu
    build: {context: .., dockerfile: docker/worker.Dockerfile}
    command: [worker, "--model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    volumes: ["models:/cache", "secrets:/secrets:ro"]
    stop_grace_period: 30s
    restart: unless-stopped

  # docker compose -f docker/compose.yaml run --rm client submit /examples/batch.jsonl --wait
  client:
    <<: *services
    profiles: [client]
    volumes: ["../examples:/examples:ro", "secrets:/secrets:ro"]

volumes:
  models:
  s3:
  secrets:
