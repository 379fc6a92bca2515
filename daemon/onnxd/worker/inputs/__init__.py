"""Make up valid inputs for a model by reading its graph, and by trying them on the source model."""
