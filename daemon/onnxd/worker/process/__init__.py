"""Start a worker, and hand its request to the right function."""
