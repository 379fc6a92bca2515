"""`python -m onnxd.worker REQUEST.json` runs one request; `--serve` forks one per order."""

import sys
from pathlib import Path

from onnxd.worker.process.forkserver import serve
from onnxd.worker.process.handlers import handle

if sys.argv[1] == "--serve":
    serve(sys.argv[2])
else:
    request = Path(sys.argv[1]).absolute()
    sys.exit(0 if handle(request, request.with_suffix(".outcome.json")) else 1)
