"""`onnxd serve`: the outbox's versions over HTTP. It reads only the outbox."""
