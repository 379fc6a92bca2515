"""Hold a model's answers against the source's."""
