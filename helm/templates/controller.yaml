{{- $controller := .Values.controller }}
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
      annotations: {{ toJson $controller.podAnnotations }}
    spec:
      {{- include "warmbatch.podBasics" (list . dict) | nindent 6 }}
      serviceAccountName: {{ include "warmbatch.name" . }}-controller
      automountServiceAccountToken: {{ $controller.markBusyPods }}
      nodeSelector: {{ toJson $controller.nodeSelector }}
      tolerations: {{ toJson $controller.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "warmbatch.selector" (list . "controller") | nindent 14 }}
      containers:
        - name: controller
          image: {{ include "warmbatch.image" (list . "services") | toJson }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --host=$(POD_IP)
            - --port={{ int .Values.port }}
            {{- if $controller.markBusyPods }}
            - --service-account=/var/run/secrets/kubernetes.io/serviceaccount
            {{- end }}
            {{- range $controller.extraArgs }}
            - {{ include "warmbatch.literal" . }}
            {{- end }}
          env:
            {{- include "warmbatch.env" (list . $controller.env) | nindent 12 }}
          resources: {{ toJson $controller.resources }}
          {{- include "warmbatch.probes" (list . 600) | nindent 10 }}
          {{- include "warmbatch.confined" . | nindent 10 }}
          volumeMounts:
            {{- include "warmbatch.mounts" . | nindent 12 }}
      volumes:
        {{- include "warmbatch.volumes" (list . $controller.scratchVolume) | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "warmbatch.metadata" (list . "controller" "controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warmbatch.selector" (list . "controller") | nindent 6 }}
