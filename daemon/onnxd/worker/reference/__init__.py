"""The source, its answers on a few inputs, and how close another model's must come."""
