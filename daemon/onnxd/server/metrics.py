"""What /metrics shows. A label is never a request's own text."""

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter("onnxd_serve_requests", "Answered requests.", ["route", "model", "status"])
SECONDS = Histogram("onnxd_serve_request_seconds", "Their time.", ["route", "model"])
IN_FLIGHT = Gauge("onnxd_serve_requests_in_flight", "Requests that wait or run.", ["model"])
BATCH_REQUESTS = Histogram(
    "onnxd_serve_batch_requests",
    "Requests that ran together.",
    ["model"],
    buckets=[1, 2, 4, 8, 16, 32, 64],
)
TOKENS = Counter("onnxd_serve_generated_tokens", "Tokens picked, in every beam.", ["model"])
GENERATIONS = Gauge("onnxd_serve_generations", "Generations that are running.", ["model"])
VERSION = Gauge("onnxd_serve_version", "The version that answers for latest.", ["model"])
BEHIND = Gauge("onnxd_serve_behind_latest", "1 while latest does not load.", ["model"])
LOAD_FAILURES = Counter("onnxd_serve_load_failures", "Loads that failed.", ["model"])
MEMORY = Gauge("onnxd_serve_model_bytes", "What the loaded versions count against the budget.")
