"""Chat templates: getting all of a conversation and its tools printed."""
