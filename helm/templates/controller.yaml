{{- $controller := .Values.controller }}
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
            {{- if $controller.markBusyPods }}
            - --service-account=/var/run/secrets/kubernetes.io/serviceaccount
            {{- end }}
            {{- range $controller.extraArgs }}
            - {{ include "warmbatch.literal" . }}
            {{- end }}
          env:
            {{- include "warmbatch.env" (list . $controller.env) | nindent 12 }}
          resources: {{ toJson $controller.resources }}
          {{- include "warmbatch.probes" (list .Values.port 600) | nindent 10 }}
          {{- include "warmbatch.confined" . | nindent 10 }}
          volumeMounts:
            - {name: declared, mountPath: /declared, readOnly: true}
            {{- include "warmbatch.mounts" . | nindent 12 }}
      volumes:
        - {name: declared, configMap: {name: {{ include "warmbatch.name" . }}-schedules}}
        {{- include "warmbatch.volumes" (list . $controller.scratchVolume) | nindent 8 }}
---
{{ include "warmbatch.budget" (list . "controller") }}
