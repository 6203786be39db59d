"""Engines turn prompts' token ids into answers' token ids."""
