"""Tiny random models, their tokenizers and adapters, and a Hub that serves them."""
