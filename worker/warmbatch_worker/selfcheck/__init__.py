"""The self-check: a few rows go through the engine and through the model's plain forward pass, and must agree."""
