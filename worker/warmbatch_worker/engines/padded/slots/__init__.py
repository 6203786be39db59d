"""The padded engine without `generate()`: rows join and leave the slots of one KV cache between steps."""
