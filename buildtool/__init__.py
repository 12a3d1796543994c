"""Make for PyTorch models: `build` turns a recipe into a package, and `load` runs one."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from buildtool.errors import Error

if TYPE_CHECKING:
    from buildtool.loader import load
    from buildtool.tasks.build import build

__version__ = "0.1.0"
__all__ = ["Error", "__version__", "build", "load"]

# A server that only loads packages should not pay for the build's imports, nor a build for NumPy's.
_LAZY = {"build": "buildtool.tasks.build", "load": "buildtool.loader"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'buildtool' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
