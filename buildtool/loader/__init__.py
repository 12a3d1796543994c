"""Loads built packages. Needs only NumPy: neither torch nor the compiler is imported."""

from buildtool.errors import CancelledError, GenerationError, OutOfMemoryError
from buildtool.loader.generation import Sequence
from buildtool.loader.library import Dim, TensorInfo
from buildtool.loader.model import Context, Entry, Model, open_model
from buildtool.loader.packages import find_package, load
from buildtool.loader.tensors import bfloat16

__all__ = [
    "CancelledError",
    "Context",
    "Dim",
    "Entry",
    "GenerationError",
    "Model",
    "OutOfMemoryError",
    "Sequence",
    "TensorInfo",
    "bfloat16",
    "find_package",
    "load",
    "open_model",
]
