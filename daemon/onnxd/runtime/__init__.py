"""The code that runs a version. Each version holds an unchanged copy of this package.

A copy is imported under a name of its own, so these modules import each other relatively, and
nothing else of onnxd. Engines and tasks are imported only where a version needs them.
"""

from .engine import CPU, Engine, OpenOptions, Port, UnavailableError
from .engines import hardware_name
from .hardware import cpu_features, default_threads
from .loading import Version
from .session import Model

__all__ = [
    "CPU",
    "Engine",
    "Model",
    "OpenOptions",
    "Port",
    "UnavailableError",
    "Version",
    "cpu_features",
    "default_threads",
    "hardware_name",
]
