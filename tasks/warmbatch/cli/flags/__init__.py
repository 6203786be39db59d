"""The commands' flags, and the `--config` file that can set them."""
