"""Spreads jobs over machines. Redis carries hints that can be rebuilt; the store has the truth."""
