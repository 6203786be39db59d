"""Static, padded batches through `generate()`: optimum-habana's on Gaudi, and transformers' elsewhere."""
