"""The steps that ask a model."""
