{{- $api := .Values.api }}
{{- if $api.existingSecret }}
{{- $name := printf "%s-api" (include "warmbatch.name" .) }}
{{- $models := list }}
{{- range (include "warmbatch.pools" . | fromJson).all }}{{ $models = append $models .servedName }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmbatch.metadata" (list . "api" "api") | nindent 2 }}
spec:
  replicas: {{ int $api.replicas }}
  selector:
    matchLabels:
      {{- include "warmbatch.selector" (list . "api") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmbatch.selector" (list . "api") | nindent 8 }}
        {{- with .Values.serviceAccounts.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ toJson $api.podAnnotations }}
    spec:
      {{- include "warmbatch.podBasics" (list . dict) | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson $api.nodeSelector }}
      tolerations: {{ toJson $api.tolerations }}
      {{- include "warmbatch.spread" (list . "api") | nindent 6 }}
      containers:
        - name: api
          image: {{ include "warmbatch.image" (list . "services") | toJson }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - {{ printf "--host=%s" $api.host | toJson }}
            - --port={{ int $api.port }}
            - --teams=/secrets/teams/teams.yaml
            {{- range uniq $models }}
            - {{ include "warmbatch.literal" (printf "--model=%s" .) }}
            {{- end }}
            {{- range $alias, $model := $api.aliases }}
            {{- if not (has $model $models) }}{{ fail (printf "The alias %s is for %s, which no pool serves; give a pool's servedName." $alias $model) }}{{ end }}
            - {{ include "warmbatch.literal" (printf "--alias=%s=%s" $alias $model) }}
            {{- end }}
            {{- range $api.extraArgs }}
            - {{ include "warmbatch.literal" . }}
            {{- end }}
          env:
            {{- include "warmbatch.env" (list . $api.env) | nindent 12 }}
          resources: {{ toJson $api.resources }}
          {{- include "warmbatch.probes" (list $api.port 120) | nindent 10 }}
          # Requests keep coming until every proxy has heard that the pod is leaving.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          {{- include "warmbatch.confined" . | nindent 10 }}
          volumeMounts:
            - {name: teams, mountPath: /secrets/teams, readOnly: true}
            {{- include "warmbatch.mounts" . | nindent 12 }}
      volumes:
        - {name: teams, secret: {secretName: {{ toJson $api.existingSecret }}}}
        {{- include "warmbatch.volumes" (list . $api.scratchVolume) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmbatch.metadata" (list . "api" "api") | nindent 2 }}
spec:
  selector:
    {{- include "warmbatch.selector" (list . "api") | nindent 4 }}
  ports: [{name: http, port: 80, targetPort: http}]
---
{{ include "warmbatch.budget" (list . "api") }}
{{- with $api.ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "warmbatch.metadata" (list $ "api" "api") | nindent 2 }}
  annotations: {{ toJson $api.ingress.annotations }}
spec:
  {{- with $api.ingress.className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- if $api.ingress.tlsSecret }}
  tls: [{hosts: [{{ toJson . }}], secretName: {{ toJson $api.ingress.tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ toJson . }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: http}}}}
{{- end }}
{{- else if or $api.ingress.host $api.aliases }}
{{- fail "The API needs keys; set api.existingSecret." }}
{{- end }}
