"""Time and profile models."""
