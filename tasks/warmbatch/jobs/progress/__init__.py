"""How far a job has got.

The counters are in `summary` for any results, in `reports` for a shard, in `job_progress` for a job and in `timeline`
over time, from which `throughput` derives rates. The document that users read is in `statistics`, which `status`
extends with the state and `wait_reasons`.
"""
