"""The `warmbatch` command."""
