{{/* Short enough that a pod's name stays its host name, by which the controller finds it. */}}
{{- define "warmbatch.name" -}}
{{- if gt (len .Release.Name) 25 }}{{ fail "The release's name may have 25 characters; choose a shorter one." }}{{ end }}
{{- .Release.Name }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "warmbatch.selector" -}}
app.kubernetes.io/name: warmbatch
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root, a component and the end of the name. */}}
{{- define "warmbatch.metadata" -}}
{{- $root := first . -}}
name: {{ include "warmbatch.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "warmbatch.selector" (initial .) | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Takes the root and the kind of image. */}}
{{- define "warmbatch.image" -}}
{{- $root := first . }}
{{- $registry := required "Set image.registry to where you pushed the images of docker/." $root.Values.image.registry }}
{{- printf "%s/warmbatch-%s:%s" $registry (last .) ($root.Values.image.tag | default $root.Chart.AppVersion) }}
{{- end }}

{{/* Takes the root, an `enabled` value and the API that it needs. Gives something only if it is on. */}}
{{- define "warmbatch.isOn" -}}
{{- $wish := toString (index . 1) }}
{{- if or (eq $wish "true") (and (eq $wish "auto") ((first .).Capabilities.APIVersions.Has (last .))) }}on{{ end }}
{{- end }}

{{- define "warmbatch.autoscales" -}}
{{- include "warmbatch.isOn" (list . .Values.autoscaling.enabled "keda.sh/v1alpha1") }}
{{- end }}

{{/* KEDA connects from its own namespace, so the name is a full one. */}}
{{- define "warmbatch.redisAddress" -}}
{{- $own := printf "%s-redis.%s.svc.%s" (include "warmbatch.name" .) .Release.Namespace .Values.clusterDomain }}
{{- printf "%s:%d" (.Values.redis.host | default $own) (int .Values.redis.port) }}
{{- end }}

{{/* Empty for an external Redis without a password. */}}
{{- define "warmbatch.redisSecret" -}}
{{- .Values.redis.existingSecret | default (ternary "" (printf "%s-redis" (include "warmbatch.name" .)) (ne .Values.redis.host "")) }}
{{- end }}

{{/* The pools with their defaults, as JSON under `all`. */}}
{{- define "warmbatch.pools" -}}
{{- $all := list }}
{{- $names := dict }}
{{- range .Values.pools }}
  {{- $pool := deepCopy $.Values.poolDefaults }}
  {{- range $key, $value := . }}{{ $_ := set $pool $key $value }}{{ end }}
  {{- $_ := set $pool "servedName" ($pool.servedName | default $pool.model) }}
  {{- $isOnHub := not (regexMatch "^(s3://|/)" $pool.model) }}
  {{- $faults := dict
    "has the name of another; give each its own" (hasKey $names $pool.name)
    "needs a revision, or new pods could get other weights; give the model's commit" (and $isOnHub (not $pool.revision))
    "has a revision, which is only for hub models; remove it" (and (not $isOnHub) (not (empty $pool.revision)))
    "has calibrate without fp8 or a sample; add one" (and $pool.calibrate (not $pool.fp8) (not $pool.sample))
    "has a sample without calibrate; add that" (and (not (empty $pool.sample)) (not $pool.calibrate))
    "has a sample, on which the engine is chosen; set engine to auto" (and (not (empty $pool.sample)) (ne $pool.engine "auto"))
    "has fp8, which CUDA does not; remove it" (and $pool.fp8 (eq $pool.device "cuda"))
    "has vllmArgs without engine vllm; add that" (and (not (empty $pool.vllmArgs)) (ne $pool.engine "vllm"))
    "has fp8, which vLLM does not calibrate; give it QUANT_CONFIG in env instead" (and $pool.fp8 (eq $pool.engine "vllm"))
    "needs an image with vLLM, since ours is for Gaudi; give one" (and (eq $pool.engine "vllm") (ne $pool.device "gaudi") (not $pool.image))
    "has dataParallel, which is for embeddings; give each pod one copy, and raise replicas or maxReplicas" (and (gt (int $pool.dataParallel) 1) (not (has $pool.engine (list "auto" "encoder"))))
    "has minReplicas above maxReplicas; lower it" (gt (int $pool.minReplicas) (int $pool.maxReplicas)) }}
  {{- range $text, $applies := $faults }}
    {{- if $applies }}{{ fail (printf "The pool %s %s." $pool.name $text) }}{{ end }}
  {{- end }}
  {{- $_ := set $names $pool.name true }}
  {{- $all = append $all $pool }}
{{- else }}
  {{- fail "Add a pool: `pools: [{name: NAME, model: MODEL, revision: COMMIT}]`." }}
{{- end }}
{{- toJson (dict "all" $all) }}
{{- end }}
