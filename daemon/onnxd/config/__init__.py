"""config.toml and a drop's options file."""

from onnxd.config.fields import *
from onnxd.config.loading import *
from onnxd.config.options import *
from onnxd.config.schema import *
