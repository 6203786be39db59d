"""Guesses a few tokens ahead and checks them in one step. A row draws as it would have, so no answer changes."""
