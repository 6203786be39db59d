"""The stages that time an engine."""
