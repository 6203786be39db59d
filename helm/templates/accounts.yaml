{{- range $component := list "worker" "controller" (ternary "" "api" (empty .Values.api.existingSecret)) | compact }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "warmbatch.metadata" (list $ $component $component) | nindent 2 }}
  annotations: {{ get $.Values.serviceAccounts (printf "%sAnnotations" $component) | toJson }}
automountServiceAccountToken: false
{{- end }}
{{- if .Values.controller.markBusyPods }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "warmbatch.metadata" (list . "controller" "mark-busy-pods") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "warmbatch.metadata" (list . "controller" "mark-busy-pods") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "warmbatch.name" . }}-mark-busy-pods
subjects:
  - kind: ServiceAccount
    name: {{ include "warmbatch.name" . }}-controller
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
