"""The client for S3, on which the store and users' files in a bucket both stand."""
