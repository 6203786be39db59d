"""Counts the Triton back end's costs on an H100. It needs the environment that has Triton."""
