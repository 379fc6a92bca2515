"""Frozen data that crosses a process boundary.

Paths are relative to the job's folder, where the worker runs. Only the standard library is used,
because a provider's own environment holds nothing else of ours.
"""

from onnxd.messages.assets import *
from onnxd.messages.bundle import *
from onnxd.messages.job import *
from onnxd.messages.manifest import *
from onnxd.messages.outcomes import *
from onnxd.messages.privacy import *
from onnxd.messages.requests import *
from onnxd.messages.results import *

# It goes up when a message changes. Fleet workers and interrupted jobs must have the same.
PROTOCOL = 11
