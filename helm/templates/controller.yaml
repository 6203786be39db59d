{{- $controller := .Values.controller }}
{{- /* The Hub's library keeps caches, and only the scratch volume can be written to. */}}
{{- $env := mergeOverwrite (dict "HF_HOME" "/scratch/huggingface") $controller.env }}
{{- $schedules := list }}
{{- range .Values.schedules }}
{{- $each := omit . "catchUp" }}
{{- if hasKey . "catchUp" }}{{ $_ := set $each "catch_up" .catchUp }}{{ end }}
{{- $schedules = append $schedules $each }}
{{- end }}
{{- $declared := dict "schedules" $schedules | toPrettyJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmbatch.metadata" (list . "controller" "schedules") | nindent 2 }}
data:
  schedules.yaml: {{ toJson $declared }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmbatch.metadata" (list . "controller" "controller") | nindent 2 }}
spec:
  replicas: {{ int $controller.replicas }}
  selector:
    matchLabels:
      {{- include "warmbatch.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmbatch.selector" (list . "controller") | nindent 8 }}
        {{- with .Values.serviceAccounts.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      # The controller reads the schedules once, and refuses to start on a mistake, which halts the rollout.
      annotations: {{ merge (dict "warmbatch/schedules" (sha256sum $declared)) $controller.podAnnotations | toJson }}
    spec:
      {{- include "warmbatch.podBasics" (list . dict) | nindent 6 }}
      serviceAccountName: {{ include "warmbatch.name" . }}-controller
      automountServiceAccountToken: {{ $controller.markBusyPods }}
      nodeSelector: {{ toJson $controller.nodeSelector }}
      tolerations: {{ toJson $controller.tolerations }}
      {{- include "warmbatch.spread" (list . "controller") | nindent 6 }}
      containers:
        - name: controller
          image: {{ include "warmbatch.image" (list . "services") | toJson }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --host=$(POD_IP)
            - --port={{ int .Values.port }}
            - --schedules=/declared/schedules.yaml
            - --work-memory={{ int $controller.workMemoryMiB }}
            - --work-timeout={{ $controller.workTimeout }}
            {{- if $controller.webhooksSecret }}
            - --webhooks=/secrets/webhooks/webhooks.yaml
            {{- end }}
            {{- if $controller.markBusyPods }}
            - --service-account=/var/run/secrets/kubernetes.io/serviceaccount
            {{- end }}
            {{- range $controller.extraArgs }}
            - {{ include "warmbatch.literal" . }}
            {{- end }}
          env:
            {{- include "warmbatch.env" (list . $env) | nindent 12 }}
            {{- with .Values.hub.existingSecret }}{{ include "warmbatch.hubToken" . | nindent 12 }}{{ end }}
          resources: {{ toJson $controller.resources }}
          {{- include "warmbatch.probes" (list .Values.port 600) | nindent 10 }}
          {{- include "warmbatch.confined" . | nindent 10 }}
          volumeMounts:
            - {name: declared, mountPath: /declared, readOnly: true}
            {{- if $controller.webhooksSecret }}
            - {name: webhooks, mountPath: /secrets/webhooks, readOnly: true}
            {{- end }}
            {{- include "warmbatch.mounts" . | nindent 12 }}
      volumes:
        - {name: declared, configMap: {name: {{ include "warmbatch.name" . }}-schedules}}
        {{- with $controller.webhooksSecret }}
        - {name: webhooks, secret: {secretName: {{ toJson . }}}}
        {{- end }}
        {{- include "warmbatch.volumes" (list . $controller.scratchVolume) | nindent 8 }}
---
{{ include "warmbatch.budget" (list . "controller") }}
