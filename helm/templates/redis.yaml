{{- $redis := .Values.redis }}
{{- if and $redis.tlsSecret (not $redis.tls) }}{{ fail "redis.tlsSecret needs redis.tls: true." }}{{ end }}
{{- if and (or $redis.sentinelUsername $redis.sentinelSecret) (not $redis.sentinelMaster) }}
  {{- fail "redis.sentinelUsername and sentinelSecret need redis.sentinelMaster." }}
{{- end }}
{{- if not $redis.host }}
{{- if or $redis.tls $redis.username $redis.sentinelMaster }}
  {{- fail "redis.tls, username and sentinelMaster are for an external Redis; set redis.host, or remove them." }}
{{- end }}
{{- $secret := include "warmbatch.redisSecret" . }}
{{- if not $redis.existingSecret }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "warmbatch.metadata" (list . "redis" "redis") | nindent 2 }}
data:
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) (lookup "v1" "Secret" .Release.Namespace $secret) | quote }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmbatch.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  ports:
    - {name: redis, port: {{ int $redis.port }}, targetPort: redis}
  selector:
    {{- include "warmbatch.selector" (list . "redis") | nindent 4 }}
---
# It keeps nothing on disk: the controller rebuilds what it held from the store.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmbatch.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "warmbatch.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmbatch.selector" (list . "redis") | nindent 8 }}
    spec:
      {{- include "warmbatch.podBasics" (list . dict) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ toJson $redis.image }}
          # A Secret that is made from a file often ends in a line break, which the clients leave out too.
          command: [sh]
          args:
            - -c
            - exec valkey-server "$@" --requirepass "$$(printf %s "$PASSWORD" | tr -d '\r\n')"
            - valkey-server
            - --bind
            - $(POD_IP)
            - --port
            - {{ int $redis.port | quote }}
            - --save
            - ""
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: {{ toJson $secret }}, key: password}}
          ports:
            - {name: redis, containerPort: {{ int $redis.port }}}
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 5}
          livenessProbe: {tcpSocket: {port: redis}, periodSeconds: 20}
          resources: {{ toJson $redis.resources }}
          {{- include "warmbatch.confined" . | nindent 10 }}
{{- end }}
