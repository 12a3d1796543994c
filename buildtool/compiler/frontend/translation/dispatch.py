"""Translates one call of an operator: directly, or as the operators that it decomposes into.

A decomposition runs on PyTorch's fake tensors, and each operator that it calls is translated as it arrives. The model
is never traced a second time.
"""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.fx.node import map_aggregate

from buildtool.compiler.frontend.torch_internals import (
    FakeTensor,
    TorchDispatchMode,
    below_autograd,
    conditions_of,
    portable_lstm,
    python_dispatcher,
    schema_of,
    storage_id,
)
from buildtool.compiler.frontend.translation import complex_numbers, schemas
from buildtool.compiler.frontend.translation.aliasing import Reference
from buildtool.compiler.frontend.translation.builder import (
    Builder,
    OperatorCall,
    Tensor,
    Type,
    Unsupported,
    element_as,
    filled,
    is_unbounded,
    view,
)
from buildtool.compiler.frontend.translation.operators import translation_of
from buildtool.compiler.frontend.translation.operators.complex_numbers import rule_for
from buildtool.compiler.frontend.translation.operators.foreign import call_c
from buildtool.compiler.frontend.translation.operators.pointwise import CONVERSIONS
from buildtool.compiler.frontend.translation.operators.quantisation import FLOAT8, to_float8
from buildtool.compiler.frontend.translation.operators.views import reshaped
from buildtool.compiler.frontend.translation.sizes import SizeTranslator, UnknownSize
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Origin
from buildtool.compiler.ir.index import ZERO, Index, as_index, product
from buildtool.compiler.ir.value import non_negative
from buildtool.errors import Error

UNTRACED: Any = object()  # a result whose fake tensor has not been computed yet
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OUR_FILES = f"{Path(__file__).parents[3]}/"
_COMPLEX = "complex numbers; work on their .real and .imag"
_RANDOM = "random results; compute them from torch.rand"
_DEFAULT_LIMIT = 4096  # of an unbacked size, where the model states none
_DEEPEST_RECURSION = 3  # beyond it, two decompositions are taken to be defined by each other


class Untranslated(Unsupported):
    def __init__(self, op: Any, is_complex: bool = False) -> None:
        super().__init__(_COMPLEX * is_complex or _RANDOM * (torch.Tag.nondeterministic_seeded in op.tags))
        self.op = op


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype.to_real() if dtype.is_complex else dtype).removeprefix("torch.")
    if name not in dtypes.BYTES or name in dtypes.FP8:
        raise Unsupported(f"the dtype {name}; convert the tensor to another")
    return name


class Dispatcher:
    """Arguments and results are References for tensors, and PyTorch's own symbolic scalars."""

    def __init__(
        self, b: Builder, sizes: SizeTranslator, fake_mode: Any, constant: Callable[[torch.Tensor], Tensor]
    ) -> None:
        self.b, self.sizes, self.fake_mode, self.constant = b, sizes, fake_mode, constant
        self.origin = Origin()
        self.aliases_matter = False
        self.written_in_c: dict[str, tuple[str, str]] = {}  # by operator: the function's name and its source
        self._decomposing: list[Any] = []

    def type_of(self, tensor: torch.Tensor) -> Type:
        if tensor.layout != torch.strided:
            raise Unsupported("a sparse tensor; keep it dense, or as indices and values for index_add")
        return Type(tuple(map(self._extent, _shape_of(tensor))), dtype_name(tensor.dtype))

    def _extent(self, traced: Any) -> Index:
        if is_unbounded(extent := self.sizes.index(traced)):
            for symbol in sorted(extent.symbols, key=lambda symbol: symbol.name):
                if is_unbounded(symbol.index) or is_unbounded(-symbol.index):
                    self.sizes.rename(symbol, self.b.capped(symbol.index, as_index(_DEFAULT_LIMIT)))
        return self.sizes.index(traced)

    def call(self, op: Any, arguments: Any, keywords: Any, traced: Any = UNTRACED) -> Any:
        name, traced = schemas.name_of(op), self._resolved(traced)
        if name in CONVERSIONS and getattr(traced, "dtype", None) in FLOAT8:
            self.b.call = OperatorCall(self.origin)
            return Reference(traced, to_float8(self.b, arguments[0].read(), traced.dtype))
        # Such a tensor is held as the float32 that it stands for, so it can only be converted back.
        given = () if name in (*CONVERSIONS, "_assert_tensor_metadata") else arguments
        for tensor in (*_listed(traced), *(each.traced for each in given if isinstance(each, Reference))):
            if isinstance(tensor, torch.Tensor):
                dtype_name(tensor.dtype)
        if name == "_assert_scalar":
            return self._assert(arguments[0], arguments[1])
        if name == "as_strided" and op.namespace == "aten":
            traced = self._traced(op, arguments, keywords, traced)
            return arguments[0].strided(self.b, traced, self.sizes.index)
        if torch.Tag.inplace_view in op.tags or name in ("resize_", "resize_as_"):
            return self._change_shape(op, arguments, keywords, traced)
        in_place, outs = schemas.changes_first_argument(op), schemas.out_names(op)
        is_complex = _has_complex(arguments, keywords, traced)
        if is_complex or name in complex_numbers.NATIVE:
            self.keep_precision()
        if translation := self._translation(op, is_complex):
            traced = self._traced(op, arguments, keywords, traced)
            result = self._translate(translation, op, arguments, keywords, traced)
        elif (in_place or outs) and (functional := schemas.functional_form(op)):
            result = self.call(functional, arguments, {key: each for key, each in keywords.items() if key not in outs})
        else:
            return self._decompose(op, arguments, keywords, traced, is_complex)
        if not in_place and not outs:
            return result
        targets = _listed(arguments[0]) if in_place else [keywords[out] for out in outs]
        stored = [self._store(target, new) for target, new in zip(targets, _listed(result), strict=True)]
        return stored[0] if len(stored) == 1 else stored

    def keep_precision(self) -> None:
        """For the rest of this operator of the model's, which eager has only in full precision."""
        self.origin = replace(self.origin, widened=("tf32", "bf16", "fp16", "amp", "int8", "fp8"))

    def _resolved(self, traced: Any) -> Any:
        """Values are conjugated at once, so no fake tensor may still have the bit that puts it off."""
        if not isinstance(traced, torch.Tensor) or not (traced.is_conj() or traced.is_neg()):
            return traced
        with self.fake_tracing():
            return torch.empty_like(traced.conj() if traced.is_conj() else traced).resolve_neg()

    def _assert(self, condition: Any, message: str) -> None:
        """Keeps run-time asserts on unbacked sizes. Guards on dims alone were checked at export."""
        with contextlib.suppress(UnknownSize):  # a stride or an offset, which the graph does not have
            holds = element_as(self.sizes.scalar(condition), "bool")
            if holds.buffers_read or any(symbol.from_data for symbol in holds.symbols):
                self.b.call = OperatorCall(self.origin)
                self.b.require(holds, message.partition(" on node ")[0])

    def _store(self, target: Reference, new: Reference) -> Reference:
        if target.traced.is_complex() and not new.traced.is_complex():
            new = self.call(torch.ops.aten._to_copy.default, [new], {"dtype": target.traced.dtype})
        old, value = target.read(), new.read()
        value = self.b.compute(value.shape, old.dtype, value) if value.dtype != old.dtype else value
        if value.shape != old.shape:  # an `out=` argument takes the result's shape
            with self.fake_tracing():
                return Reference(target.traced.resize_(new.traced.shape), value)
        target.write(self.b, value)
        return target

    def _change_shape(self, op: Any, arguments: Any, keywords: Any, traced: Any) -> Reference:
        if not schemas.name_of(op).startswith("resize_"):
            if (functional := schemas.functional_form(op)) is None:
                raise Untranslated(op)
            result: Reference = self.call(functional, arguments, keywords, traced)
            result.traced = self._traced(op, arguments, keywords, traced)
            return result
        traced = self._traced(op, arguments, keywords, traced)
        kind, old = self.type_of(traced), arguments[0].read()
        if ZERO in old.shape:
            return Reference(traced, filled(kind.shape, kind.dtype, 0))
        if (product(old.shape) - product(kind.shape)).bounds[0] < 0:
            raise Unsupported("more elements than its tensor has; use pad or cat")
        return arguments[0].strided(self.b, traced, self.sizes.index)  # type: ignore[no-any-return]

    # ---- direct translations ----

    def _translation(self, op: Any, is_complex: bool) -> Callable[..., Any] | None:
        if is_complex and (name := schemas.name_of(op)) not in complex_numbers.NATIVE:
            translation = translation_of(op) if name in complex_numbers.REARRANGING else None
            return translation and partial(complex_numbers.for_each_part, translation)
        in_c = self.written_in_c.get(schema_of(op).name)
        return partial(call_c, *in_c, schema_of(op)) if in_c else translation_of(op)

    def _translate(self, translation: Callable[..., Any], op: Any, arguments: Any, keywords: Any, traced: Any) -> Any:
        b = self.b
        tensors = [each for each in _listed(traced) if isinstance(each, torch.Tensor)]
        call = b.call = OperatorCall(
            self.origin,
            lambda: [self.type_of(tensor) for tensor in tensors],
            lambda: _common_dtype(_fakes(arguments[:2])),
            lambda: self.sizes.index_or_range(_unknown_size(traced, self.sizes)),
            lambda: _is_channels_last(arguments[0].traced),
            lambda: [(dtype_name(x.dtype), list(map(self.sizes.index_or_range, x.shape))) for x in tensors],
        )
        values, named = map_aggregate((arguments, keywords), self._operand)
        result = translation(b, *values, **named)
        for old, new in call.changes:
            arguments[next(at for at, value in enumerate(values) if value is old)].write(b, new)
        if not tensors:
            self.sizes.learn_from_data(traced, result)
            return traced

        def again(number: int) -> Callable[[Tensor], Tensor]:
            def step(x: Tensor) -> Tensor:
                interrupted, b.call = b.call, call
                found: Tensor = _listed(translation(b, x, *values[1:], **named))[number]
                b.call = interrupted
                return found

            return step

        is_view = self._is_view(op, arguments, keywords, tensors[0])
        references: list[Reference | None] = []
        for number, (fake, value) in enumerate(zip(_listed(traced), _listed(result), strict=True)):
            if fake is None:
                references.append(None)
                continue
            value = self._conformed(fake, value)
            references.append(arguments[0].viewed(fake, value, again(number)) if is_view else Reference(fake, value))
        return references if isinstance(traced, list | tuple) else references[0]

    def _operand(self, argument: Any) -> Any:
        return argument.read() if isinstance(argument, Reference) else self.sizes.scalar(argument)

    def _conformed(self, traced: Any, value: Tensor) -> Tensor:
        """The value with the dtype that PyTorch gives it. Also binds the result's unbacked sizes."""
        sizes = _shape_of(traced)
        shape = tuple(self._checked_size(size, extent) for size, extent in zip(sizes, value.shape, strict=False))
        if value.rank == len(sizes) and shape != value.shape:
            value = view(value, shape, value)
        dtype = dtype_name(traced.dtype)
        return value if value.dtype == dtype else self.b.compute(value.shape, dtype, value)

    def _checked_size(self, traced: Any, found: Index) -> Index:
        """Checks a size at run time against what tracing assumed about it."""
        assumed = self.sizes.index_or_range(traced)
        if isinstance(assumed, Index):
            self.b.require_same_size(found, assumed)
            return assumed if any(symbol.from_data for symbol in (found - assumed).symbols) else found
        low, high = assumed
        fits = non_negative(found - low) & non_negative(high - found)
        self.b.require(fits, "a size that depends on data is outside the range that the model asserts")
        self.sizes.learn_from_data(traced, found)
        return found

    def _is_view(self, op: Any, arguments: Any, keywords: Any, result: torch.Tensor) -> bool:
        if schema_of(op).is_mutable or not schemas.may_alias(op):
            return False
        source = arguments[0].traced
        if not schemas.is_composite(op) or _share_memory(source, result):
            return True
        # A saved program has forgotten which of its tensors shared memory.
        return self.aliases_matter and _share_memory(source, _listed(self._traced(op, arguments, keywords))[0])

    def _traced(self, op: Any, arguments: Any, keywords: Any, traced: Any = UNTRACED) -> Any:
        if traced is not UNTRACED:
            return traced
        with self.fake_tracing():
            traced = op(*_fakes(arguments), **_fakes(keywords))
        return self._resolved(traced)

    @contextlib.contextmanager
    def fake_tracing(self, differentiable: bool = False) -> Iterator[None]:
        # Below autograd, a composite operator such as `linear` arrives whole.
        with (
            portable_lstm(),
            self.fake_mode,
            python_dispatcher(),
            torch.set_grad_enabled(differentiable),
            contextlib.nullcontext() if differentiable else below_autograd(),
        ):
            yield

    # ---- decompositions ----

    def _decompose(self, op: Any, arguments: Any, keywords: Any, traced: Any, is_complex: bool) -> Any:
        if self._decomposing.count(op) >= _DEEPEST_RECURSION:
            raise Untranslated(op, is_complex)
        refusals: list[Unsupported] = []
        bugs: list[Exception] = []
        rule = is_complex and rule_for(op, self._traced(op, arguments, keywords, traced))
        for function in [rule] if rule else schemas.decompositions(op):
            assumed = None if self._decomposing else self._guards()
            self._decomposing.append(op)
            try:
                result = self.run(function, arguments, keywords)
            except Unsupported as reason:
                refusals.append(reason)
                continue
            except Exception as error:
                bugs += [error] * _is_our_fault(error)
                message = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
                refusals.append(Unsupported(f"these arguments ({message})"))
                continue
            finally:
                self._decomposing.pop()
            if assumed is not None:
                self._require_new_guards(assumed)
            if result is not NotImplemented:
                return self._adopted(op, arguments, result, traced)
        raise next(iter([*bugs, *refusals]), Untranslated(op, is_complex))

    def run(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """Translates the operators that a function of torch's tensors calls."""
        mode = TranslationMode(self)

        def as_fake(argument: Any) -> Any:
            if not isinstance(argument, Reference):
                return argument
            mode.references[id(argument.traced)] = argument
            return argument.traced

        fakes, named = map_aggregate((arguments, keywords), as_fake)
        with warnings.catch_warnings(), self.fake_tracing(), mode:
            warnings.simplefilter("ignore")
            result = function(*_plain(fakes), **_plain(named))
        return map_aggregate(tuple(result) if isinstance(result, tuple) else result, mode.reference)

    def _adopted(self, op: Any, arguments: Any, result: Any, traced: Any) -> Any:
        """A decomposition's results as the operator's own. Only a view may share an argument's memory."""
        argument_storages: list[Any] = []
        if schemas.may_alias(op) or schemas.is_composite(op):
            map_aggregate(arguments, lambda each: argument_storages.append(getattr(each, "storage", None)))

        def adopt(found: Any, fake: Any) -> Any:
            if not isinstance(found, Reference):
                if isinstance(found, _SYMBOLIC) and fake is not UNTRACED:
                    is_flag = isinstance(found, torch.SymBool)
                    self.sizes.learn_from_data(fake, self._flag(found) if is_flag else self.sizes.scalar(found))
                return found
            if fake is None:
                return None
            if found.storage in argument_storages:
                return found if fake is UNTRACED else found.viewed(fake, self._conformed(fake, found.read()), _same)
            if fake is UNTRACED:
                with self.fake_tracing():
                    fake = torch.empty_like(found.traced)
            value = self._fitted(fake, found.read())
            return value and Reference(fake, value)

        if not isinstance(result, list | tuple):
            if (adopted := adopt(result, traced)) is None and isinstance(traced, torch.Tensor):
                raise Unsupported("these arguments: its decomposition gives another shape")
            return adopted
        fakes = [UNTRACED] * len(result) if traced is UNTRACED else traced
        return [adopt(found, fake) for found, fake in zip(result, fakes, strict=True)]

    def _fitted(self, traced: Any, value: Tensor) -> Tensor | None:
        """None where tracing disagrees about the shape, as it does for by-products such as saved statistics."""
        if value.rank != len(_shape_of(traced)) and any(extent.symbols for extent in value.shape):
            return None
        value, shape = self._conformed(traced, value), self.type_of(traced).shape
        if product(value.shape) is product(shape):
            return reshaped(value, shape) if value.shape != shape else value
        # Two different expressions may be the same size.
        alike = value.rank == len(shape) and all(
            mine is theirs or (mine - theirs).symbols for mine, theirs in zip(value.shape, shape, strict=True)
        )
        return view(value, shape, value) if alike else None

    def _flag(self, condition: Any) -> Any:
        return self.b.measure(element_as(self.sizes.scalar(condition), "int64"), 0, 1, "not a truth value")

    def _guards(self) -> dict[Any, None]:
        environment = self.fake_mode.shape_env
        return dict.fromkeys(conditions_of(environment) if environment else ())

    def _require_new_guards(self, before: dict[Any, None]) -> None:
        """A decomposition may add guards after export has collected its own. Those become run-time checks."""
        for condition in self._guards():
            # Torch adds `!=` guards wherever a stride happens to become contiguous, which changes no result.
            if condition in before or isinstance(condition, sympy.Ne):
                continue
            with contextlib.suppress(UnknownSize):
                holds = self.sizes.value(condition)
                dims = sorted(symbol.name for symbol in holds.symbols if not symbol.from_data)
                if isinstance(condition, sympy.Eq) and condition.lhs.is_Symbol and condition.rhs.is_Integer and dims:
                    raise Unsupported(f"a size that depends on the dim {dims[0]}; give that axis a fixed size")
                self.b.require(holds, "the operator was not compiled for these sizes")


class TranslationMode(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher
        self.references: dict[int, Reference] = {}
        self._alive: list[Any] = []  # so that no id is used twice

    def reference(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if id(argument) not in self.references:
            real = argument.constant if isinstance(argument, FakeTensor) else argument
            if real is None:
                raise Unsupported("these arguments: PyTorch's decomposition creates a tensor outside the dispatcher")
            self._alive.append(argument)
            self.references[id(argument)] = Reference(argument, self.dispatcher.constant(real))
        return self.references[id(argument)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim" or schemas.name_of(op).startswith(("sym_", "is_contiguous", "is_strides_like")):
            return op(*args, **(kwargs or {}))
        arguments, keywords = map_aggregate((args, kwargs or {}), self.reference)

        def fake(result: Any) -> Any:
            if not isinstance(result, Reference):
                return result
            self._alive.append(result.traced)
            self.references[id(result.traced)] = result
            return result.traced

        results = _plain(map_aggregate(self.dispatcher.call(op, arguments, keywords), fake))
        return tuple(results) if len(schema_of(op).returns) > 1 else results


def _is_our_fault(error: Exception) -> bool:
    """PyTorch rejects arguments by raising, in its own code or in a call from ours. Any other exception is a bug."""
    file = traceback.extract_tb(error.__traceback__)[-1].filename
    is_rejection = isinstance(error, RuntimeError) and not isinstance(error, RecursionError)
    return isinstance(error, Error) or (file.startswith(_OUR_FILES) and not is_rejection)


def _shape_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def _has_complex(*values: Any) -> bool:
    for value in values:
        value = value.traced if isinstance(value, Reference) else value
        if isinstance(value, list | tuple | dict):
            found = _has_complex(*(value.values() if isinstance(value, dict) else value))
        else:
            dtype = value.dtype if isinstance(value, torch.Tensor) else value
            found = dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)
        if found:
            return True
    return False


def _same(x: Tensor) -> Tensor:
    return x


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _plain(value: Any) -> Any:
    """Without the immutable lists of FX, which some decompositions try to change."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _fakes(arguments: Any) -> Any:
    return _plain(map_aggregate(arguments, lambda each: each.traced if isinstance(each, Reference) else each))


def _is_channels_last(x: torch.Tensor) -> bool:
    return bool(x.is_contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d))


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return storage_id(first) == storage_id(second)


def _unknown_size(traced: Any, sizes: SizeTranslator) -> Any:
    """The unbacked size that an operator returns, or that is in its result's shape."""
    if not isinstance(traced, torch.Tensor):
        return traced
    unknown = [size for size in traced.shape if not isinstance(sizes.index_or_range(size), Index)]
    if len(unknown) != 1 and traced.dim() != 1:
        raise Unsupported("a size that the model ties to another; pass it as output_size")
    return (unknown or traced.shape)[0]


def _common_dtype(pair: Any) -> str:
    """The dtype to which PyTorch promotes two arguments."""
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return dtype_name(torch.result_type(*(stand_ins.get(type(side), side) for side in pair)))
