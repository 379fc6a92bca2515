"""Publish a version by one rename, with its pages, and explain failures."""
