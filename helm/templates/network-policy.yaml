{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $ours := dict "matchLabels" (dict "app.kubernetes.io/name" "warmbatch" "app.kubernetes.io/instance" .Release.Name) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmbatch.metadata" (list . "network" "pods") | nindent 2 }}
spec:
  podSelector: {{ toJson $ours }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: {{ int .Values.port }}}]
      from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ toJson $policy.monitoringNamespace }}}}
  {{- with $policy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to: [{podSelector: {{ toJson $ours }}}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- if .Values.api.existingSecret }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmbatch.metadata" (list . "network" "api") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmbatch.selector" (list . "api") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ int .Values.api.port }}}]
      {{- with $policy.apiClients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- if not .Values.redis.host }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmbatch.metadata" (list . "network" "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmbatch.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ int .Values.redis.port }}}]
      from:
        - podSelector: {{ toJson $ours }}
        - podSelector: {matchLabels: {warmbatch/client: "true"}}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ toJson $policy.kedaNamespace }}}}
        {{- with $policy.redisClients }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
{{- end }}
