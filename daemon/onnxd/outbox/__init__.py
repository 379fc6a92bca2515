"""Assemble a version, publish it by one rename, and explain failures."""
