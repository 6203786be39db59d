{{- range $pool := (include "warmbatch.pools" . | fromJson).all }}
{{- $name := printf "pool-%s" $pool.name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmbatch.metadata" (list $ "worker" $name) | nindent 2 }}
spec:
  {{- /* With KEDA, Helm and the autoscaler would compete for it. */}}
  {{- if not (include "warmbatch.autoscales" $) }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $pool.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    # A surge would need a spare card.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $pool.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "warmbatch.selector" (list $ "worker") | nindent 6 }}
      warmbatch/pool: {{ $pool.name | quote }}
  template:
    {{- include "warmbatch.modelPod" (list $ $pool "worker") | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "warmbatch.metadata" (list $ "worker" $name) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $pool.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warmbatch.selector" (list $ "worker") | nindent 6 }}
      warmbatch/pool: {{ $pool.name | quote }}
{{- if $pool.calibrate }}
{{- $pod := include "warmbatch.modelPod" (list $ $pool "calibrate") }}
---
# Not a hook, which would hold up the installation. A Job cannot be changed, so its name follows its content.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "warmbatch.metadata" (list $ "calibration" (printf "calibrate-%s-%s" $pool.name (sha256sum $pod | trunc 8))) | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    {{- $pod | nindent 4 }}
{{- end }}
{{- end }}
