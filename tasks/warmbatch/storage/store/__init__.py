"""Where jobs are kept. Nothing in a store is ever overwritten."""
