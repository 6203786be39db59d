store: s3://batches/store
image: {registry: registry.example.com/team, pullSecrets: [registry-login]}
serviceAccounts:
  workerAnnotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::123456789012:role/warmbatch"}
  controllerAnnotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::123456789012:role/warmbatch"}
  apiAnnotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::123456789012:role/warmbatch"}
api:
  existingSecret: teams
  aliases: {gpt-4o-mini: large}
  ingress: {host: batches.example.com, className: nginx, tlsSecret: batches-tls}
controller: {webhooksSecret: webhooks}
redis: {host: redis.data.svc.cluster.local, username: batches, existingSecret: redis-login, tls: true, tlsSecret: redis-ca}
networkPolicy:
  egress:
    - to: [{ipBlock: {cidr: 10.0.0.0/8}}] # Redis and the Kubernetes API server.
    - ports: [{port: 443}] # S3, and STS for the roles.
poolDefaults: {device: cuda}
pools:
  - name: large
    model: s3://batches/models/large
    servedName: large
    tensorParallel: 4
    extraArgs: [--static-shapes]
    cacheVolume: {persistentVolumeClaim: {claimName: models}}
  - {name: vectors, model: s3://batches/models/e5, servedName: e5, engine: encoder, dataParallel: 2}
