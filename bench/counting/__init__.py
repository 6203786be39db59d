"""The parts of `bench/cards.py`, which counts what the engines would cost on a card."""
