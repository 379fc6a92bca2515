"""The modules that are joined into a version's run.py, as its task and providers need them.

They share one namespace there, so each imports names, not modules, and no name is defined twice.
"""

import importlib
import pkgutil

from onnxd.runtime.cuda import *
from onnxd.runtime.cuda_driver import *
from onnxd.runtime.loading import *
from onnxd.runtime.session import *
from onnxd.runtime.tensorrt import *

for _module in pkgutil.iter_modules(__path__):  # A task's module registers its own class.
    importlib.import_module(f"{__name__}.{_module.name}")
