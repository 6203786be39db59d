{{- $pool := first (include "warmbatch.pools" . | fromJson).all }}
{{- $row := dict "url" "/v1/completions" "body" (dict "prompt" "The sky is" "max_tokens" 4 "temperature" 0) }}
{{- if eq $pool.engine "encoder" }}{{ $row = dict "url" "/v1/embeddings" "body" (dict "input" "The sky is blue.") }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmbatch.metadata" (list . "test" "test") | nindent 2 }}
data:
  batch.jsonl: {{ set $row "custom_id" "test" | toJson | toJson }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "warmbatch.metadata" (list . "test" "test") | nindent 2 }}
    {{- with .Values.serviceAccounts.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "warmbatch.podBasics" (list . dict) | nindent 2 }}
  serviceAccountName: {{ include "warmbatch.name" . }}-worker
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: submit
      image: {{ include "warmbatch.image" (list . "services") | toJson }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - submit
        - /test/batch.jsonl
        - {{ printf "--model=%s" $pool.servedName | include "warmbatch.literal" }}
        - --wait
        - --timeout={{ int .Values.test.timeoutSeconds }}
        - --deadline={{ int .Values.test.timeoutSeconds }}
        - --priority=1000
        - --retention=1h
      env:
        {{- include "warmbatch.env" (list . dict) | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      {{- include "warmbatch.confined" . | nindent 6 }}
      volumeMounts:
        {{- include "warmbatch.mounts" . | nindent 8 }}
        - {name: test, mountPath: /test}
  volumes:
    {{- include "warmbatch.volumes" (list . dict) | nindent 4 }}
    - {name: test, configMap: {name: {{ include "warmbatch.name" . }}-test}}
