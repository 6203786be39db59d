"""What `plan` reports about a job without generating anything."""
