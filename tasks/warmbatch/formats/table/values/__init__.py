"""The values in a table's cells, between Arrow, Python and JSON."""
