"""The text on either side of the encoder engine."""
