"""Builds the model that a worker serves from its checkpoint: with adapters, quantized, or split over ranks."""
