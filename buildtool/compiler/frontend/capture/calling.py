"""The calling convention: flat, named tensors on the outside, and whatever the model takes and returns inside."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from buildtool.compiler.frontend.loading.saved_program import SavedProgram
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.errors import CompileError
from buildtool.messages import suggestion

_NUMBERS = {int: torch.int64, float: torch.float64, bool: torch.bool}
_NUMBERS |= {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class FlatEntry(torch.nn.Module):
    """One entry point as a module that takes its tensors in order and returns a tuple of tensors."""

    def __init__(self, model: torch.nn.Module, entry: EntryRequest) -> None:
        super().__init__()
        self.model = model
        self.entry = entry
        has_method = not entry.function and not isinstance(model, SavedProgram)
        self.positional = _check_arguments(model, entry) if has_method else ()
        is_nested = has_method and any("." in tensor.name for tensor in entry.tensors)
        self.kinds = _annotations(_function(model, entry)) if is_nested else {}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(tensors).values())

    def named_outputs(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.entry.function:
            return name_outputs(self.entry.function(self.model, *tensors), self.entry.outputs)
        inputs = {spec.name: tensor for spec, tensor in zip(self.entry.tensors, tensors, strict=True)}
        inputs |= copy.deepcopy(self.entry.constants)
        if isinstance(self.model, SavedProgram):
            return name_outputs(self.model(inputs), self.entry.outputs)
        arguments = _nest(inputs)
        method = self.model if self.entry.method == "forward" else _method(self.model, self.entry.method)
        arguments |= {
            name: _as_annotated(arguments[name], kind) for name, kind in self.kinds.items() if name in arguments
        }
        positional = [arguments.pop(name) for name in self.positional]
        return name_outputs(method(*positional, **arguments), self.entry.outputs)


def _method(model: torch.nn.Module, name: str) -> Callable[..., Any]:
    method = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), model)
    if not callable(method):
        own = [key for key in dir(model) if not key.startswith("_") and not hasattr(torch.nn.Module, key)]
        raise CompileError(f"the model has no method '{name}'; {suggestion(name, ['forward', *own], 'methods')}")
    return method


def _function(model: torch.nn.Module, entry: EntryRequest) -> Callable[..., Any]:
    method = _method(model, entry.method)
    return method.forward if isinstance(method, torch.nn.Module) else method  # type: ignore[no-any-return]


def _annotations(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError):  # one names what is imported only for a type checker
        return dict(getattr(owner, "__annotations__", {}))


def _as_annotated(value: Any, kind: Any) -> Any:
    """A dict becomes the dataclass or the named tuple that its annotation names, at any depth."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        takes_dicts = any((typing.get_origin(each) or each) in (dict, Mapping) for each in parts)
        return value if takes_dicts else functools.reduce(_as_annotated, parts, value)
    if isinstance(value, list) and parts:
        kinds = parts if origin is tuple and len(parts) == len(value) and ... not in parts else [parts[0]] * len(value)
        return list(map(_as_annotated, value, kinds))
    if not isinstance(value, dict):
        return value
    if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
        fields = _annotations(kind)
        return kind(**{name: _as_annotated(item, fields.get(name)) for name, item in value.items()})
    return {name: _as_annotated(item, parts[-1] if parts else None) for name, item in value.items()}


def _check_arguments(model: torch.nn.Module, entry: EntryRequest) -> tuple[str, ...]:
    """Returns the inputs that can only be passed by position."""
    parameters = inspect.signature(_function(model, entry)).parameters
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any_name = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    given = [name.split(".")[0] for name in (*(tensor.name for tensor in entry.tensors), *entry.constants)]
    for name in given:
        hint = suggestion(name, [other for other in named if other not in given], "other arguments")
        # A method with **kwargs would silently accept a misspelt name.
        if name not in named and (not takes_any_name or _is_typo(name, named.keys() - set(given))):
            raise CompileError(f"inputs.{name}: {entry.method}() has no such argument; {hint}")
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in given]:
        raise CompileError(f"{entry.method}() also needs {', '.join(missing)}; add it to 'inputs'")
    return tuple(name for name, p in named.items() if p.kind is p.POSITIONAL_ONLY and name in given)


def _is_typo(name: str, parameters: set[str]) -> bool:
    return bool(difflib.get_close_matches(name, parameters, cutoff=0.88))


def _nest(inputs: Mapping[str, Any], prefix: str = "") -> Any:
    """`features.0` and `batch.ids` become a list and a dict."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in inputs.items():
        head, _, rest = name.partition(".")
        groups.setdefault(head, {})[rest] = value
    items = {head: group[""] if "" in group else _nest(group, f"{prefix}{head}.") for head, group in groups.items()}
    if not all(key.isdigit() for key in items):
        return items
    if missing := [index for index in range(len(items)) if str(index) not in items]:
        raise CompileError(f"inputs: {prefix}{missing[0]} is missing; a list's items are numbered from 0")
    return [items[str(index)] for index in range(len(items))]


def name_outputs(result: Any, wanted: Sequence[str] | None) -> dict[str, torch.Tensor]:
    fields = _fields(result)
    # A named tuple's fields are selected by name if all the names match, and renamed in order otherwise.
    if fields is not None and isinstance(result, tuple) and wanted:
        fields = fields if all(name.split(".")[0] in fields for name in wanted) else None
    leaves = _pick(fields, wanted) if fields is not None else _name_in_order(result, wanted)
    leaves = [(name, torch.full((), x, dtype=_NUMBERS[type(x)]) if type(x) in _NUMBERS else x) for name, x in leaves]
    for name, value in leaves:
        if not isinstance(value, torch.Tensor):
            raise CompileError(
                f"output '{name}' is a {type(value).__name__}, not a tensor; return a tensor, or pick others "
                "with 'outputs'"
            )
        if value.is_complex():
            raise CompileError(f"output '{name}' is complex, which the C API lacks; return torch.view_as_real of it")
    if not leaves:
        raise CompileError("the model returns no tensor")
    if len(dict(leaves)) < len(leaves):
        raise CompileError(f"two outputs have the same name among {', '.join(name for name, _ in leaves)}")
    return dict(leaves)


def _pick(fields: Mapping[Any, Any], wanted: Sequence[str] | None) -> list[tuple[str, Any]]:
    leaves = [leaf for key, value in fields.items() for leaf in _flatten(str(key), value)]
    picked = []
    for name in wanted or ():
        matches = [leaf for leaf in leaves if leaf[0] == name or leaf[0].startswith(f"{name}.")]
        if not matches:
            raise CompileError(f"outputs: the model returns no '{name}'; {suggestion(name, dict(leaves), 'outputs')}")
        picked += matches
    return picked or leaves


def _name_in_order(result: Any, wanted: Sequence[str] | None) -> list[tuple[str, Any]]:
    items = [item for item in (result if isinstance(result, tuple | list) else [result]) if item is not None]
    if wanted and len(wanted) != len(items):
        items = [value for _, value in _flatten("", items)]
        if len(wanted) != len(items):
            raise CompileError(f"outputs: {len(wanted)} name(s) for the {len(items)} tensor(s) that the model returns")
    names = wanted or [f"output_{position}" for position in range(len(items))]
    return [leaf for name, item in zip(names, items, strict=True) for leaf in _flatten(name, item)]


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    fields = _fields(value)
    if fields is None and isinstance(value, tuple | list):
        fields = dict(enumerate(value))
    if fields is not None:
        for key, item in fields.items():
            yield from _flatten(f"{name}.{key}", item)
    elif value is not None:
        yield name, value
