"""One reader for each kind of file. Each yields the file's rows as record batches of a bounded size."""
