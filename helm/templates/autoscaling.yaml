{{- if include "warmbatch.autoscales" . }}
{{- $redis := .Values.redis }}
{{- $secret := include "warmbatch.redisSecret" . }}
{{- $needsSecrets := or $secret $redis.tlsSecret $redis.sentinelSecret }}
{{- if $needsSecrets }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "warmbatch.metadata" (list . "worker" "redis") | nindent 2 }}
spec:
  secretTargetRef:
    {{- with $secret }}
    - {parameter: password, name: {{ toJson . }}, key: password}
    {{- end }}
    {{- with $redis.sentinelSecret }}
    - {parameter: sentinelPassword, name: {{ toJson . }}, key: password}
    {{- end }}
    {{- with $redis.tlsSecret }}
    - {parameter: ca, name: {{ toJson . }}, key: ca.crt}
    {{- end }}
{{- end }}
{{- range $pool := (include "warmbatch.pools" . | fromJson).all }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "warmbatch.metadata" (list $ "worker" (printf "pool-%s" $pool.name)) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "warmbatch.name" $ }}-pool-{{ $pool.name }}
  minReplicaCount: {{ int $pool.minReplicas }}
  maxReplicaCount: {{ int $pool.maxReplicas }}
  pollingInterval: {{ int $.Values.autoscaling.pollingSeconds }}
  cooldownPeriod: {{ int $pool.idleSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          # Kubernetes allows no more than an hour.
          stabilizationWindowSeconds: {{ min $pool.idleSeconds 3600 }}
  triggers:
    - type: {{ ternary "redis" "redis-sentinel" (empty $redis.sentinelMaster) }}
      metadata:
        {{- if $redis.sentinelMaster }}
        addresses: {{ include "warmbatch.redisAddress" $ | toJson }}
        sentinelMaster: {{ toJson $redis.sentinelMaster }}
        {{- with $redis.sentinelUsername }}
        sentinelUsername: {{ toJson . }}
        {{- end }}
        {{- else }}
        address: {{ include "warmbatch.redisAddress" $ | toJson }}
        {{- end }}
        {{- with $redis.username }}
        username: {{ toJson . }}
        {{- end }}
        enableTLS: {{ quote $redis.tls }}
        databaseIndex: {{ int $redis.database | quote }}
        listName: {{ printf "warmbatch:backlog:%s" $pool.servedName | toJson }}
        listLength: {{ int $pool.shardsPerWorker | quote }}
        # Anything higher would strand small jobs.
        activationListLength: "0"
      {{- if $needsSecrets }}
      authenticationRef:
        name: {{ include "warmbatch.name" $ }}-redis
      {{- end }}
{{- end }}
{{- end }}
