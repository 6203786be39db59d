"""Compares the engines on an operator's sample, for `calibrate` and `verify`."""
