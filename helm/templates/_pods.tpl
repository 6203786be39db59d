{{/* As JSON, with nothing that Kubernetes would take for a variable. */}}
{{- define "warmbatch.literal" -}}
{{- toString . | replace "$" "$$" | toJson }}
{{- end }}

{{/* Takes the root and further variables. Credentials come as files, which a running process reads again. */}}
{{- define "warmbatch.env" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $redis := $values.redis }}
{{- $options := list }}
{{- if include "warmbatch.redisSecret" $root }}{{ $options = append $options "password_file=/secrets/redis/password" }}{{ end }}
{{- if $redis.tlsSecret }}{{ $options = append $options "ssl_ca_certs=/secrets/redis-tls/ca.crt" }}{{ end }}
{{- with $redis.sentinelMaster }}{{ $options = append $options (printf "master_name=%s" .) }}{{ end }}
{{- with $redis.sentinelUsername }}{{ $options = append $options (printf "sentinel_username=%s" (urlquery .)) }}{{ end }}
{{- if $redis.sentinelSecret }}{{ $options = append $options "sentinel_password_file=/secrets/sentinel/password" }}{{ end }}
{{- $scheme := printf "%s%s" (ternary "redis" "sentinel" (empty $redis.sentinelMaster)) (ternary "s" "" $redis.tls) }}
{{- $user := ternary "" (printf "%s@" (urlquery $redis.username)) (empty $redis.username) }}
{{- $broker := printf "%s://%s%s/%d?%s" $scheme $user (include "warmbatch.redisAddress" $root) (int $redis.database) (join "&" $options) }}
{{- $variables := dict
  "WARMBATCH_STORE" (required "Set store to s3://bucket/prefix." $values.store)
  "WARMBATCH_BROKER" (trimSuffix "?" $broker)
  "WARMBATCH_LOG_FORMAT" "json"
  "TMPDIR" "/scratch" }}
{{- /* Not AWS_ENDPOINT_URL, which would send the login of workload identity to S3 too. */}}
{{- with $values.s3.endpoint }}{{ $_ := set $variables "AWS_ENDPOINT_URL_S3" . }}{{ end }}
{{- with $values.s3.stsEndpoint }}{{ $_ := set $variables "AWS_ENDPOINT_URL_STS" . }}{{ end }}
{{- if $values.s3.tlsSecret }}{{ $_ := set $variables "AWS_CA_BUNDLE" "/secrets/s3-tls/ca.crt" }}{{ end }}
{{- with $values.s3.region }}{{ $_ := set $variables "AWS_DEFAULT_REGION" . }}{{ end }}
{{- if $values.s3.existingSecret }}
  {{- $_ := set $variables "WARMBATCH_S3_CREDENTIALS" "/secrets/s3" }}
  {{- $_ := set $variables "AWS_EC2_METADATA_DISABLED" "true" }}
{{- end -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- range $name, $value := mergeOverwrite $variables (last .) }}
- name: {{ toJson $name }}
  value: {{ include "warmbatch.literal" $value }}
{{- end }}
{{- end }}

{{- define "warmbatch.hubToken" -}}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ toJson . }}, key: HF_TOKEN}}
{{- end }}

{{/* The Secrets that every pod mounts, as JSON by folder. */}}
{{- define "warmbatch.secrets" -}}
{{- $all := dict
  "redis" (include "warmbatch.redisSecret" .)
  "redis-tls" .Values.redis.tlsSecret
  "sentinel" .Values.redis.sentinelSecret
  "s3" .Values.s3.existingSecret
  "s3-tls" .Values.s3.tlsSecret }}
{{- range $folder, $secret := $all }}{{ if not $secret }}{{ $_ := unset $all $folder }}{{ end }}{{ end }}
{{- toJson $all }}
{{- end }}

{{- define "warmbatch.mounts" -}}
- {name: scratch, mountPath: /scratch}
{{- range $folder, $_ := include "warmbatch.secrets" . | fromJson }}
- {name: {{ $folder }}, mountPath: /secrets/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}

{{/* Takes the root and the scratch volume's source. */}}
{{- define "warmbatch.volumes" -}}
- {{ merge (dict "name" "scratch") (last . | default (dict "emptyDir" dict)) | toJson }}
{{- range $folder, $secret := include "warmbatch.secrets" (first .) | fromJson }}
- {name: {{ $folder }}, secret: {secretName: {{ toJson $secret }}}}
{{- end }}
{{- end }}

{{/* Takes the root and changes to the security context. */}}
{{- define "warmbatch.podBasics" -}}
{{- $context := dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- range $key, $value := last . }}{{ $_ := set $context $key $value }}{{ end -}}
# A Service named like the product would else add WARMBATCH_* variables.
enableServiceLinks: false
securityContext: {{ toJson $context }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "warmbatch.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the port and the longest start in seconds. Neither path fails for an outage of Redis or the store. */}}
{{- define "warmbatch.probes" -}}
ports:
  - {name: http, containerPort: {{ int (first .) }}}
startupProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add (last .) 4) 5 }}
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* These two take the root and a component, and keep one of its pods through the loss or the drain of a node. */}}
{{- define "warmbatch.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "warmbatch.selector" . | nindent 8 }}
{{- end }}

{{- define "warmbatch.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "warmbatch.metadata" (append . (last .)) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warmbatch.selector" . | nindent 6 }}
{{- end }}
