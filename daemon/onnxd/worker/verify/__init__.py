"""Verify a candidate on the probes, and a winner once more as its user will load it."""
