"""Runs jobs, recipes or a whole development fleet on this machine."""
