"""Imports a user's Python from its source, and notes what was read."""

from __future__ import annotations

import ast
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import operator
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from buildtool.errors import Error
from buildtool.wording import suggestion

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_INSTALLED = tuple(f"{folder}/" for folder in (*_LIBRARY_FOLDERS, *torch.__path__, Path(__file__).parents[2]))


class ImportRecorder:
    """While active, records the hash of each file imported from outside Python's own and installed packages."""

    def __init__(self) -> None:
        self.files: dict[Path, str] = {}
        self.imported_names: set[str] = set()

    def __enter__(self) -> ImportRecorder:
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        is_source = spec is not None and type(spec.loader) is importlib.machinery.SourceFileLoader
        if spec and spec.origin and is_source and not _is_installed(spec.origin):
            spec.loader = _RecordingLoader(name, spec.origin, self)
        return spec

    def import_file(self, path: Path) -> ModuleType:
        sys.path.insert(0, str(path.parent))
        name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "buildtool_model"
        loader = _RecordingLoader(name, str(path), self)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module

    def import_module(self, name: str, folder: Path) -> ModuleType:
        sys.path.insert(0, str(folder))
        self.imported_names.add(name.split(".")[0])
        return importlib.import_module(name)

    def distributions(self) -> list[str]:
        """The installed packages, besides torch, that the user's code imports."""
        names = {
            name
            for name in self.imported_names - {"torch", "buildtool", *sys.stdlib_module_names}
            if _is_installed(getattr(sys.modules.get(name), "__file__", None) or "")
        }
        owners = importlib.metadata.packages_distributions() if names else {}
        return sorted({owner for name in names for owner in owners.get(name, ())})


def named_in(module: ModuleType, file: str, name: str) -> Any:
    first = name.split(".")[0]
    if not hasattr(module, first):
        defined = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
        raise Error(f"{file} does not define '{first}'; {suggestion(first, defined, 'names')}")
    return operator.attrgetter(name)(module)


def _is_installed(file: str) -> bool:
    # Torch and transformers import code that they generate or download; it is theirs, and their versions stand for it.
    is_generated = "/transformers_modules/" in file or file.endswith("_non_scriptable.py")
    return is_generated or file.startswith(_INSTALLED) or "/site-packages/" in file


class _RecordingLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, recorder: ImportRecorder) -> None:
        super().__init__(name, path)
        self.recorder = recorder

    def get_code(self, fullname: str) -> CodeType:
        # Python trusts a .pyc whose source has the same size and mtime, so none is read or written.
        source = self.get_data(self.path)
        self.recorder.files[Path(self.path).absolute()] = hashlib.sha256(source).hexdigest()
        tree = ast.parse(source, self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self.recorder.imported_names |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                self.recorder.imported_names.add(node.module.split(".")[0])
        return compile(tree, self.path, "exec", dont_inherit=True)
