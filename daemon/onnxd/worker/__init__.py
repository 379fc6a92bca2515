"""Everything that loads a model. Each request runs in a process of its own."""
