store: s3://batches/store
image: {registry: registry.example.com/team}
s3: {existingSecret: s3-keys}
hub: {existingSecret: hub-token}
pools:
  - name: llama
    model: meta-llama/Llama-3.1-8B-Instruct
    revision: 0e9e39f249a16976918f6564b8830bc894c89659
    fp8: true
    maxReplicas: 16
