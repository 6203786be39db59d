"""Where things are kept: the store, which is create-only, and users' own files. Each is local or in a bucket."""
