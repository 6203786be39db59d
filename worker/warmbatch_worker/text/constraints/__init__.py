"""Constraints: from schemas, patterns and choices to the tokens that an answer may take."""
