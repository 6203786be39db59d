# templates/monitoring.yaml lays these panels out as a Grafana dashboard.
schemaVersion: 39
refresh: 30s
time: {from: now-6h, to: now}
templating:
  list: [{name: source, label: Prometheus, type: datasource, query: prometheus}]
panels:
  - title: Unfinished shards
    expr: max by (model) (warmbatch_unfinished_shards{job="__JOB__"} and on (instance) warmbatch_controller_leading == 1)
    legend: "{{model}}"
    unit: short
  - title: Workers
    expr: max by (model, state) (warmbatch_workers{job="__JOB__"} and on (instance) warmbatch_controller_leading == 1)
    legend: "{{model}}: {{state}}"
    unit: short
  - title: Jobs ended in an hour
    expr: sum by (state) (increase(warmbatch_jobs_ended_total{job="__JOB__"}[1h]))
    legend: "{{state}}"
    unit: short
  - title: Rows a second
    expr: sum by (outcome) (rate(warmbatch_rows_total{job="__JOB__"}[5m]))
    legend: "{{outcome}}"
    unit: short
  - title: Tokens a second
    expr: sum by (kind) (rate(warmbatch_tokens_total{job="__JOB__"}[5m]))
    legend: "{{kind}}"
    unit: short
  - title: Shards that left in 5 minutes
    expr: sum by (outcome) (increase(warmbatch_shards_total{job="__JOB__"}[5m]))
    legend: "{{outcome}}"
    unit: short
  - title: Answers in each engine
    expr: warmbatch_open_samples{job="__JOB__"}
    legend: "{{pod}}"
    unit: short
  - title: Device memory
    expr: warmbatch_device_memory_bytes{job="__JOB__"}
    legend: "{{pod}}"
    unit: bytes
  - title: Compilations after the warm-up, in 5 minutes
    expr: increase(warmbatch_late_compilations_total{job="__JOB__"}[5m])
    legend: "{{pod}}"
    unit: short
  - title: Calls that Gaudi ran on the CPU
    expr: sum by (operation) (warmbatch_cpu_fallbacks_total{job="__JOB__"})
    legend: "{{operation}}"
    unit: short
  - title: Start-up
    expr: max by (phase) (warmbatch_startup_seconds{job="__JOB__"})
    legend: "{{phase}}"
    unit: s
