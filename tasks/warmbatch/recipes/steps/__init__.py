"""What a recipe does to its rows. Each step has one module, with its keys and its work."""
