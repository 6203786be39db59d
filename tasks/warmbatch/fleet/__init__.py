"""Spreads jobs over machines. The store has the truth, and Redis only a cache and queues that can be rebuilt."""
