"""The fleet's worker: a Celery consumer in front of a warm model."""
