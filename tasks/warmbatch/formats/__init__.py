"""Reads and writes users' files. It knows no job: `warmbatch.jobs.formats` ties these to one."""
