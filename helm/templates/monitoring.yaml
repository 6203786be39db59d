{{- $monitoring := .Values.monitoring }}
{{- /* The operator names a monitor's job after it. */}}
{{- $job := printf "%s/%s-metrics" .Release.Namespace (include "warmbatch.name" .) }}
{{- if include "warmbatch.isOn" (list . $monitoring.enabled "monitoring.coreos.com/v1") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "warmbatch.metadata" (list . "monitoring" "metrics") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: warmbatch
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [worker, controller]}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 30s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "warmbatch.metadata" (list . "monitoring" "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml"
    | replace "__JOB__" $job
    | replace "__STALLED_MINUTES__" (int $monitoring.stalledMinutes | toString)
    | replace "__FAILING_SHARE__" (toString $monitoring.failingShare)
    | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmbatch.metadata" (list . "monitoring" "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  {{- $board := .Files.Get "files/dashboard.yaml" | replace "__JOB__" $job | fromYaml }}
  {{- $source := dict "type" "prometheus" "uid" "${source}" }}
  {{- $panels := list }}
  {{- range $at, $panel := $board.panels }}
    {{- $place := dict "x" (mul (mod $at 3) 8) "y" (mul (div $at 3) 8) "w" 8 "h" 8 }}
    {{- $target := dict "refId" "A" "expr" $panel.expr "legendFormat" $panel.legend }}
    {{- $unit := dict "defaults" (dict "unit" $panel.unit "min" 0) }}
    {{- $panels = append $panels (dict "id" (add1 $at) "type" "timeseries" "title" $panel.title "datasource" $source "gridPos" $place "targets" (list $target) "fieldConfig" $unit) }}
  {{- end }}
  {{- $own := dict "panels" $panels "uid" (sha256sum $job | trunc 16) "title" (printf "warmbatch: %s/%s" .Release.Namespace .Release.Name) }}
  {{ printf "warmbatch-%s-%s.json" .Release.Namespace .Release.Name }}: {{ mergeOverwrite $board $own | toJson | toJson }}
{{- end }}
