"""Prove that a provider works, and compile for it."""
