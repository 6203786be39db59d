"""The `dedupe` step, and its measures of similarity."""
