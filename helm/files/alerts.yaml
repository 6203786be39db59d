# docs/reference/fleet/kubernetes.md says what to do about each. A standby controller's figures are stale, so only the leader's count.
groups:
  - name: warmbatch
    rules:
      - record: model:warmbatch_unfinished_shards:max
        expr: >-
          max by (job, model) (warmbatch_unfinished_shards{job="__JOB__"}
          and on (instance) warmbatch_controller_leading{job="__JOB__"} == 1)
      - record: model_state:warmbatch_workers:max
        expr: >-
          max by (job, model, state) (warmbatch_workers{job="__JOB__"}
          and on (instance) warmbatch_controller_leading{job="__JOB__"} == 1)
      - record: model_outcome:warmbatch_rows:rate10m
        expr: >-
          sum by (job, model, outcome) (rate(warmbatch_rows_total{job="__JOB__"}[10m])
          * on (instance) group_left (model) warmbatch_worker_info{job="__JOB__"})

      - alert: WarmbatchJobStalled
        expr: >-
          model:warmbatch_unfinished_shards:max{job="__JOB__"} > 0
          and on (model) model_state:warmbatch_workers:max{job="__JOB__", state="ready"} > 0
          unless on (model) model_outcome:warmbatch_rows:rate10m{job="__JOB__"} > 0
        for: __STALLED_MINUTES__m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} has work and ready workers, and no row is finishing."}
      - alert: WarmbatchRowsFailing
        expr: >-
          sum by (job, model) (model_outcome:warmbatch_rows:rate10m{job="__JOB__", outcome="failed"})
          / sum by (job, model) (model_outcome:warmbatch_rows:rate10m{job="__JOB__"}) > __FAILING_SHARE__
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Many rows of {{ $labels.model }} are failing."}
      - alert: WarmbatchBacklogWithoutWorkers
        expr: >-
          model:warmbatch_unfinished_shards:max{job="__JOB__"} > 0
          unless on (model) model_state:warmbatch_workers:max{job="__JOB__", state=~"starting|ready"} > 0
        for: 20m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} has work, and no worker is starting."}
      - alert: WarmbatchWarmUpFailing
        expr: >-
          model_state:warmbatch_workers:max{job="__JOB__", state=~"failed|lost"} > 0
          unless model_state:warmbatch_workers:max{job="__JOB__"}
          <= model_state:warmbatch_workers:max{job="__JOB__"} offset 30m
          unless on (model) max_over_time(model_state:warmbatch_workers:max{job="__JOB__", state="ready"}[30m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Workers of {{ $labels.model }} are ending before they are ready."}
      - alert: WarmbatchCompilingWhileServing
        expr: increase(warmbatch_late_compilations_total{job="__JOB__"}[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} keeps compiling graphs after its warm-up."}
      - alert: WarmbatchControllerSilent
        expr: >-
          time() - max by (job) (warmbatch_controller_last_pass_timestamp_seconds{job="__JOB__"}) > 120
          or absent(warmbatch_controller_last_pass_timestamp_seconds{job="__JOB__"})
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No controller is going through the jobs."}
      - alert: WarmbatchScheduleFailed
        expr: >-
          max by (job, schedule) (warmbatch_schedule_failed{job="__JOB__"}
          and on (instance) warmbatch_controller_leading{job="__JOB__"} == 1) > 0
        labels: {severity: warning}
        annotations: {summary: "The last run of {{ $labels.schedule }} failed, or is short of its rows."}
      - alert: WarmbatchScheduleMissed
        expr: >-
          max by (job, schedule) (warmbatch_schedule_missed_timestamp_seconds{job="__JOB__"} > 0) > time() - 12 * 3600
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.schedule }} has missed or skipped a run."}
