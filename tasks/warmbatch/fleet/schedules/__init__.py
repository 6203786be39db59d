"""Cron for recipes and jobs: one run for each due time, whichever controller sees it."""
