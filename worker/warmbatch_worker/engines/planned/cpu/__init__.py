"""The planned engine's CPU kernels. Each sums in one fixed order, so a row has the same bits in any batch."""
