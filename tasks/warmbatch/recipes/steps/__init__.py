"""What a recipe does to its rows."""
