"""Turn a drop into the portable model."""
