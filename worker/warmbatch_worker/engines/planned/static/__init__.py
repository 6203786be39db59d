"""The planned engine in a fixed set of shapes, for devices that compile or record a graph for each."""
