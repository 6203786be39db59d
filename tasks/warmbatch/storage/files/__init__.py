"""Users' own files, on this machine or in a bucket."""
