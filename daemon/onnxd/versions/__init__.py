"""What concerns several versions: regressions, staleness, retention and `compare`."""
