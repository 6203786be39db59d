store: s3://batches/store
image: {registry: registry.example.com/team}
s3: {existingSecret: s3-keys, endpoint: "http://minio.storage.svc.cluster.local:9000"}
pools:
  - name: small
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    device: cpu
    idleSeconds: 300
