"""Tiny random models, their tokenizers and adapters, and a hub that serves them."""
