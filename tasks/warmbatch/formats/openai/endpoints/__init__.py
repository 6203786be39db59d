"""The endpoints of a Batch file: one module for each, with its body and the shape of its response."""
