"""The commands. Each parses its flags, calls one function and prints the result."""
