"""Imports a user's Python from its source, and records what was imported."""

from __future__ import annotations

import ast
import contextlib
import enum
import importlib.machinery
import importlib.metadata
import importlib.util
import operator
import os
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any
from unittest.mock import patch

from buildtool.compiler.frontend.loading.installed import (
    FRAMEWORKS,
    Search,
    is_installed,
    is_standard,
    uninstalled_modules,
)
from buildtool.errors import Error
from buildtool.messages import suggestion

_SourceLoader = importlib.machinery.SourceFileLoader
_IMPORTING = frozenset({"importlib", "_frozen_importlib", "_frozen_importlib_external", "pkgutil", "runpy"})


class Caller(enum.Enum):
    MODEL = enum.auto()
    LIBRARY = enum.auto()  # an installed one that the model's code has called, and no framework


class ImportRecorder:
    """While active, notes where imports look, and has the user's modules compiled from their source."""

    def __init__(self, untraced: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext) -> None:
        self.searches: set[Search] = set()
        self.preloaded_files: set[str] = set()
        self.uses_cwd = False
        self._untraced = untraced
        self._imported_names: set[str] = set()
        self._own_packages = {"transformers_modules"}  # remote code
        self._usual_path = list(sys.path)
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> ImportRecorder:
        self._preloaded = set(sys.modules)
        for name, file in uninstalled_modules():
            self.preloaded_files.add(file)
            self.searches.add(Search(name.partition(".")[0], (None,)))
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)
        cached_code = _SourceLoader.get_code

        # Patched on the class, since `spec_from_file_location` makes a loader without asking any finder.
        def get_code(loader: _SourceLoader, name: str) -> CodeType | None:
            return cached_code(loader, name) if is_installed(str(loader.path)) else self._compile(loader)

        self._undo.enter_context(patch.object(_SourceLoader, "get_code", get_code))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        self.searches |= {Search(name, (None,)) for name in self._imported_names & self._preloaded}

    def _compile(self, loader: _SourceLoader) -> CodeType:
        # Python trusts a .pyc whose source has the same size and mtime, so none is read or written.
        tree = ast.parse(loader.get_data(loader.path), loader.path)
        if "/transformers_modules/" not in str(loader.path) and loader.name.partition(".")[0] not in FRAMEWORKS:
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    self._imported_names |= {alias.name.split(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    self._imported_names.add(node.module.split(".")[0])
        return compile(tree, loader.path, "exec", dont_inherit=True)

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        # A finder lists whole folders, but only this name matters.
        with self._untraced():
            finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        is_own = spec is not None and spec.has_location and not is_installed(str(spec.origin))
        if path is not None:
            if name.partition(".")[0] not in (*FRAMEWORKS, "transformers_modules"):
                self._searched(name, [folder for folder in path if not is_installed(f"{folder}/")])
        elif (caller := self.caller(_IMPORTING)) or is_own or name in self._imported_names:
            self._searched(name, self._search_path())
            if caller is Caller.MODEL:
                self._imported_names.add(name)
        return spec

    def _search_path(self) -> list[str | None]:
        """`sys.path`, with None in place of the part that the build gave it."""
        usual, now = self._usual_path, list(sys.path)
        for start in range(len(now)):
            if now[start : start + len(usual)] == usual:
                return [*now[:start], None, *now[start + len(usual) :]]
        first = next((number for number, folder in enumerate(now) if folder == usual[-1]), len(now))
        return [*(folder for folder in now[:first] if folder not in usual), None, *now[first + 1 :]]

    def _searched(self, name: str, folders: Sequence[str | None]) -> None:
        if folders:
            self.uses_cwd |= any(folder is not None and not os.path.isabs(folder) for folder in folders)
            self.searches.add(Search(name, tuple(None if each is None else os.path.abspath(each) for each in folders)))

    def caller(self, through: Collection[str]) -> Caller | None:
        """Who made the call that triggered our hook, directly or `through` those standard modules."""
        frame: FrameType | None = sys._getframe(1)
        while frame and str(frame.f_globals.get("__name__")).startswith("buildtool."):
            frame = frame.f_back
        caller = Caller.MODEL
        while frame:
            file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
            if is_standard(file):
                if package not in through and (caller is Caller.MODEL or package in _IMPORTING):
                    return None
            elif package in self._own_packages or not (package in FRAMEWORKS or is_installed(file)):
                return caller
            elif package in FRAMEWORKS:
                return None
            else:
                caller = Caller.LIBRARY
            frame = frame.f_back
        return None

    def import_file(self, path: Path) -> ModuleType:
        sys.path.insert(0, str(path.parent))
        name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "buildtool_model"
        loader = _SourceLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(self._compile(loader), vars(module))
        return module

    def import_module(self, name: str, folder: Path) -> ModuleType:
        sys.path.insert(0, str(folder))
        package = name.partition(".")[0]
        self._imported_names.add(package)
        self._own_packages |= {package} - FRAMEWORKS
        return importlib.import_module(name)

    def distributions(self) -> list[str]:
        """The installed packages, besides torch, that the user's code imports."""
        names = {
            name
            for name in self._imported_names - {"torch", "buildtool", *sys.stdlib_module_names}
            if is_installed(getattr(sys.modules.get(name), "__file__", None) or "")
        }
        owners = importlib.metadata.packages_distributions() if names else {}
        return sorted({owner for name in names for owner in owners.get(name, ())})


def named_in(module: ModuleType, file: str, name: str) -> Any:
    first = name.split(".")[0]
    if not hasattr(module, first):
        defined = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
        raise Error(f"{file} does not define '{first}'; {suggestion(first, defined, 'names')}")
    return operator.attrgetter(name)(module)


def user_function(file: Path, name: str) -> Callable[..., Any]:
    recorder = next((finder for finder in sys.meta_path if isinstance(finder, ImportRecorder)), ImportRecorder())
    return named_in(recorder.import_file(file), file.name, name)  # type: ignore[no-any-return]
