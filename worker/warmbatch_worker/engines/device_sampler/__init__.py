"""The sampler for cards: tokens are drawn where the logits are, in a fixed set of shapes."""
