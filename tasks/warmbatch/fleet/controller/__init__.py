"""The fleet's controller, which reconciles the queues with the jobs in the store."""
