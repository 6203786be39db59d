"""The planned engine in plain torch operations: for cards, and for models whose layers must stay as they are."""
