# A fleet on one machine, for a trial: docker compose -f docker/compose.yaml up --build
# The API key and the password of Redis and S3 are made at the first start, and the service `secrets` shows the key.
name: warmbatch

x-fleet: &fleet
  WARMBATCH_STORE: s3://batches/store
  AWS_ENDPOINT_URL_S3: http://s3:9000
  AWS_ACCESS_KEY_ID: trial
  AWS_EC2_METADATA_DISABLED: "true"

x-with-secrets: &with-secrets
  volumes: ["secrets:/secrets:ro"]
  depends_on: {secrets: &made {condition: service_completed_successfully}}

x-warmbatch: &warmbatch
  <<: *with-secrets
  entrypoint: [sh, -c, '. /secrets/env && exec warmbatch "$$@"', warmbatch]
  environment: *fleet
  depends_on: {secrets: *made, redis: {condition: service_started}, s3: {condition: service_healthy}}

# They name no image, because Compose builds them side by side, and two builds of one tag collide.
x-services: &services
  <<: *warmbatch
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
        export AWS_SECRET_ACCESS_KEY=$$password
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

  # SeaweedFS takes its login from the AWS_* variables, and makes the bucket at the first write. Keep it at 4.18 or
  # newer: in 4.16, several create-only writes of one key could all succeed.
  s3:
    <<: *with-secrets
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c, '. /secrets/env && exec weed "$$@"', weed]
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1 # Its other parts ask for no login, so they stay within the container.
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=9000
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: trial
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9000/healthz"]
      interval: 5s
      start_period: 60s
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["seaweedfs:/data", "secrets:/secrets:ro"]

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
  seaweedfs:
  secrets:
