{{/* Takes a pool. The flags that a worker and its calibration share. */}}
{{- define "warmbatch.modelFlags" -}}
{{- $flags := list (printf "--model=%s" .model) (printf "--engine=%s" .engine) (printf "--dtype=%s" .dtype) "--scratch-dir=/scratch" }}
{{- with .revision }}{{ $flags = append $flags (printf "--revision=%s" .) }}{{ end }}
{{- if .fp8 }}{{ $flags = append $flags "--quantize=fp8" }}{{ end }}
{{- range $name, $size := dict "tensor" .tensorParallel "data" .dataParallel "pipeline" .pipelineParallel }}
  {{- if gt (int $size) 1 }}{{ $flags = append $flags (printf "--%s-parallel=%d" $name (int $size)) }}{{ end }}
{{- end }}
{{- with .vllmArgs }}
  {{- $words := list }}
  {{- range . }}{{ $words = append $words (printf "'%s'" (replace "'" "'\\''" .)) }}{{ end }}
  {{- $flags = append $flags (printf "--vllm-args=%s" (join " " $words)) }}
{{- end }}
{{- /* Only the Gaudi image has DeepSpeed, and neither vLLM nor spread experts take a strategy. */}}
{{- if and (gt (int .tensorParallel) 1) (ne .device "gaudi") (ne .engine "vllm") (not (has "--enable-expert-parallel" .extraArgs)) }}{{ $flags = append $flags "--parallel-strategy=native" }}{{ end }}
{{- range concat $flags .extraArgs }}
- {{ include "warmbatch.literal" . }}
{{- end }}
{{- end }}

{{/* Takes the device and the pool. */}}
{{- define "warmbatch.resources" -}}
{{- $device := first . }}
{{- $pool := last . }}
{{- $cards := mul $pool.tensorParallel $pool.dataParallel $pool.pipelineParallel }}
{{- $requests := dict "cpu" (mul $cards $device.perCard.cpu) "memory" (printf "%dGi" (mul $cards $device.perCard.memoryGi)) }}
{{- /* A CPU worker sizes its threads and its cache by its limits. */}}
{{- $limits := ternary (deepCopy $requests) dict (empty $device.card) }}
{{- with $device.card }}{{ $_ := set $limits . $cards }}{{ end }}
{{- with $device.perCard.hugepagesMi }}{{ $_ := set $limits "hugepages-2Mi" (printf "%dMi" (mul $cards .)) }}{{ end }}
{{- /* One side of a resource that the pool sets takes the place of both of ours. */}}
{{- range $own := values $pool.resources }}
  {{- range $name, $_ := $own }}{{ $_ := unset $requests $name }}{{ $_ := unset $limits $name }}{{ end }}
{{- end }}
{{- mergeOverwrite (dict "requests" $requests "limits" $limits) $pool.resources | toJson }}
{{- end }}

{{/* Takes the root, the pool and the command: `worker` or `calibrate`. */}}
{{- define "warmbatch.modelPod" -}}
{{- $root := index . 0 }}
{{- $pool := index . 1 }}
{{- $serves := eq (index . 2) "worker" }}
{{- $device := get ($root.Files.Get "files/devices.yaml" | fromYaml) $pool.device }}
{{- $isGaudi := eq $pool.device "gaudi" }}
{{- /* Intel documents its image only as root. */}}
{{- $user := ternary (dict "runAsNonRoot" false "runAsUser" 0 "runAsGroup" 0) dict $isGaudi }}
{{- range $key, $value := $pool.podSecurityContext }}{{ $_ := set $user $key $value }}{{ end }}
{{- $env := ternary (dict "HABANA_LOGS" "/scratch/habana-logs") dict $isGaudi -}}
metadata:
  labels:
    {{- include "warmbatch.selector" (list $root (ternary "worker" "calibration" $serves)) | nindent 4 }}
    warmbatch/pool: {{ $pool.name | quote }}
    {{- with $root.Values.serviceAccounts.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations: {{ toJson $pool.podAnnotations }}
spec:
  {{- include "warmbatch.podBasics" (list $root $user) | nindent 2 }}
  serviceAccountName: {{ include "warmbatch.name" $root }}-worker
  automountServiceAccountToken: false
  restartPolicy: {{ ternary "Always" "Never" $serves }}
  # A worker hands its shards back within 10 seconds.
  terminationGracePeriodSeconds: 30
  {{- range $key, $value := pick $pool "hostIPC" "runtimeClassName" "priorityClassName" "nodeSelector" "affinity" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  {{- $own := ternary list (list (dict "key" $device.card "operator" "Exists" "effect" "NoSchedule")) (empty $device.card) }}
  {{- with concat $own $pool.tolerations }}
  tolerations: {{ toJson . }}
  {{- end }}
  containers:
    - name: {{ index . 2 }}
      image: {{ $pool.image | default (include "warmbatch.image" (list $root (ternary "gaudi-vllm" $pool.device (eq $pool.engine "vllm")))) | toJson }}
      imagePullPolicy: {{ $root.Values.image.pullPolicy }}
      args:
        - {{ index . 2 }}
        - --device={{ $device.flag }}
        {{- if $serves }}
        - {{ printf "--served-model-name=%s" $pool.servedName | include "warmbatch.literal" }}
        - --host=$(POD_IP)
        - --port={{ int $root.Values.port }}
        {{- else if $pool.sample }}
        - {{ printf "--input-file=%s" $pool.sample | include "warmbatch.literal" }}
        {{- end }}
        {{- include "warmbatch.modelFlags" $pool | indent 8 }}
      env:
        {{- include "warmbatch.env" (list $root (mergeOverwrite $env (dict "HOME" "/cache") $pool.env)) | nindent 8 }}
        {{- with $root.Values.hub.existingSecret }}{{ include "warmbatch.hubToken" . | nindent 8 }}{{ end }}
      resources: {{ include "warmbatch.resources" (list $device $pool) }}
      {{- if $serves }}
      {{- include "warmbatch.probes" (list $root.Values.port $pool.startupSeconds) | nindent 6 }}
      {{- end }}
      {{- if $isGaudi }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL], add: [SYS_NICE]}
      {{- else }}
      {{- include "warmbatch.confined" . | nindent 6 }}
      {{- end }}
      volumeMounts:
        {{- include "warmbatch.mounts" $root | nindent 8 }}
        - {name: cache, mountPath: /cache}
        {{- if not $pool.hostIPC }}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- end }}
  volumes:
    {{- include "warmbatch.volumes" (list $root $pool.scratchVolume) | nindent 4 }}
    - {{ merge (dict "name" "cache") ($pool.cacheVolume | default (dict "emptyDir" dict)) | toJson }}
    - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ toJson $pool.sharedMemory }}}}
{{- end }}
