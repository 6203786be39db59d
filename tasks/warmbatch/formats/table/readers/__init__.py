"""One reader for each kind of file. Each yields the file's rows as pieces of a bounded size."""
