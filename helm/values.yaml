# docs/reference/fleet/kubernetes.md explains these. `store`, `image.registry` and one pool are required.

# Where jobs are kept: s3://bucket/prefix.
store: ""

image:
  # The images are REGISTRY/warmbatch-services, -cpu, -cuda, -gaudi and -gaudi-vllm.
  registry: ""
  tag: "" # The chart's appVersion by default.
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each needs `name`, `model` and, for a Hub model, `revision`. It may also have any key of `poolDefaults`.
pools: []

# Each has `name`, `cron`, and either `recipe`, as text, or `input` and `options`; see docs/reference/jobs/schedules.md.
schedules: []

poolDefaults:
  device: gaudi # Or cuda, or cpu.
  servedName: "" # The name that jobs ask for; the model's by default.
  engine: auto
  vllmArgs: [] # With engine vllm: its own flags, a word each.
  dtype: auto
  fp8: false
  calibrate: false # With fp8 or a sample: a Job calibrates, on cards of its own.
  sample: "" # The address of a Batch file, on which that Job chooses the engine.
  tensorParallel: 1
  dataParallel: 1 # For embeddings. A model that generates gets more pods instead.
  pipelineParallel: 1
  extraArgs: [] # Further flags of `warmbatch worker`.
  env: {}
  image: "" # A whole reference, such as one with a digest.

  replicas: 1 # Where there is no KEDA.
  minReplicas: 0
  maxReplicas: 8
  shardsPerWorker: 4
  idleSeconds: 1800 # Before a pod is removed. Keep it above a usual warm-up.
  startupSeconds: 7200 # The longest start: download, calibration and compiling.
  maxUnavailable: 25% # In an upgrade, and in a drain.

  resources: {} # Laid over the device's, in files/devices.yaml.
  sharedMemory: 16Gi
  cacheVolume: {} # Any volume source, for models and kernels; an emptyDir by default.
  scratchVolume: {} # Likewise, for constants and recipes. Keep it on a local disk.
  hostIPC: false
  runtimeClassName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podSecurityContext: {}

s3:
  # With the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, pods use their workload identity.
  existingSecret: ""
  endpoint: ""
  stsEndpoint: "" # Where workload identity logs in, if that is not Amazon's usual address.
  tlsSecret: "" # With the key ca.crt, for a private authority.
  region: ""

hub:
  existingSecret: "" # With the key HF_TOKEN.

redis:
  host: "" # An external Redis, by its full name. Without one, the chart runs its own.
  port: 6379
  database: 0
  username: ""
  existingSecret: "" # With the key `password`. The bundled Redis gets a random one by default.
  tls: false
  tlsSecret: "" # With the key ca.crt, for a private authority.
  sentinelMaster: "" # Then `host` and `port` are Sentinel's.
  sentinelUsername: ""
  sentinelSecret: "" # With the key `password`, if Sentinel itself asks for one. It may be `existingSecret` again.
  image: valkey/valkey:9.1.0
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

controller:
  replicas: 2
  markBusyPods: true # So that idle pods go first. It needs the right to patch this namespace's pods.
  webhooksSecret: "" # With the key webhooks.yaml, which has each team's url and secret.
  # The limits of each child process that reads an input or runs a recipe's steps.
  workMemoryMiB: 2048
  workTimeout: 6h
  extraArgs: []
  env: {}
  resources:
    requests: {cpu: 200m, memory: 1Gi}
    limits: {memory: 6Gi} # For the controller and its children together.
  scratchVolume: {} # Sorting takes twice a job's output, or five times an input from the API.
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

api:
  existingSecret: "" # With the key teams.yaml; see docs/reference/fleet/api.md. It turns the API and the status page on.
  replicas: 2
  host: 0.0.0.0 # Not the pod's own address, which `kubectl port-forward` does not use. "::" for IPv6.
  port: 8000
  aliases: {} # Further names for a pool's servedName, such as {gpt-4o-mini: NAME}.
  ingress:
    host: "" # It turns the Ingress on.
    className: ""
    tlsSecret: ""
    annotations: {}
  extraArgs: [] # Such as a team's limits: --max-queued-rows, --max-stored-bytes and --max-requests-per-minute.
  env: {}
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 2Gi}
  scratchVolume: {} # Sending a job's results takes three times their size.
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

serviceAccounts:
  # For workload identity, such as eks.amazonaws.com/role-arn.
  workerAnnotations: {}
  controllerAnnotations: {}
  apiAnnotations: {}
  podLabels: {}

autoscaling:
  enabled: auto # If the cluster has KEDA.
  pollingSeconds: 15

monitoring:
  enabled: auto # If the cluster has the Prometheus operator.
  labels: {} # That your Prometheus selects monitors and rules by.
  dashboard: true
  stalledMinutes: 30
  failingShare: 0.05

networkPolicy:
  enabled: true
  kedaNamespace: keda
  monitoringNamespace: monitoring
  redisClients: [] # Further peers, beside this namespace's pods with the label warmbatch/client: "true".
  apiClients: [] # Peers that may reach the API. With none, anyone may who has a key.
  egress: [] # With any rule, pods may reach only that, DNS and the bundled Redis.

test:
  timeoutSeconds: 3600

port: 8080
clusterDomain: cluster.local
