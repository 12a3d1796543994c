"""The entry points that the runtime's generator calls: prefill of one sequence's chunk, a decoding step, an encoder."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.capture.entries import exported_entries
from buildtool.compiler.frontend.generation.fitting import Fitting
from buildtool.compiler.frontend.generation.interface import CannotGenerate
from buildtool.compiler.frontend.generation.lengths import with_own_lengths
from buildtool.compiler.frontend.generation.token_rules import TokenRules, listed, start_token
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.frontend.translation.builder import Unsupported
from buildtool.compiler.frontend.translation.translate import ExportedEntry, translate
from buildtool.compiler.ir.graph import PAGE, Function, Generation, Graph, Source
from buildtool.compiler.ir.term import deep_recursion
from buildtool.compiler.options import Dim, Extent, TensorInput
from buildtool.errors import CompileError
from buildtool.formats.generation import (
    CACHE_PAGES,
    DECODE,
    ENCODE,
    ENCODER_PAGES,
    ENCODER_TOKENS,
    LOGITS,
    PREFILL,
    SEQUENCES,
    STATE_SLOTS,
    STEPS,
    TABLE_PAGES,
    TOKENS,
)

_CHUNK = 512  # tokens of a prompt in one step
_FIXED_CHUNK = 32  # a recurrent layer pads its tokens to blocks, or loops over them, so its graph holds for one size
_MOST_LOGITS = 64  # rows in one step
_MOST_CACHED_TOKENS, _MOST_SLOTS = 1 << 24, 1 << 16
_TRACED_POOL = 16  # pages or slots
_Shapes = Mapping[str, tuple[str | int, ...]]
_Progress = Callable[[str, int, int], None]


class Steps:
    """Refuses a model whose tokens meet anywhere but in attention and state that we can take over."""

    def __init__(self, model: Any, request: ExportRequest) -> None:
        assert request.generate
        fitting = Fitting(model, request.generate)
        self._model, self._request, self.max_sequences = model, request, request.generate.max_sequences
        self.decoder, self._rules = fitting.decoder, TokenRules(model, fitting.refused_token)
        self.chunk = min(_CHUNK, fitting.max_length) if fitting.takes_chunks else 1
        self._fewest_tokens = 2
        stop, refused = tuple(listed(model.generation_config.eos_token_id)), fitting.refused_token
        self.generation = Generation(fitting.max_length, fitting.token_limit, stop, refused)
        if encoder := self.decoder.encoder:
            self.generation = replace(
                self.generation,
                start=start_token(model),
                encoder_token_limit=encoder.token_limit,
                encoder_shape=encoder.shape,
                encoder_length=encoder.max_length,
            )

    @property
    def dims(self) -> tuple[Dim, ...]:
        dims = [
            Dim(TOKENS, min(self._fewest_tokens, self.chunk), self.chunk),
            Dim(LOGITS, 1, min(_MOST_LOGITS, self.chunk)),
            Dim(SEQUENCES, 1, self.max_sequences),
            Dim(TABLE_PAGES, 1, math.ceil(self.generation.max_length / PAGE)),
            Dim(CACHE_PAGES, 1, _MOST_CACHED_TOKENS // PAGE),
        ]
        if encoder := self.decoder.encoder:
            pages = math.ceil(encoder.max_length / PAGE)
            dims.append(Dim(ENCODER_PAGES, 1 if encoder.token_limit else pages, pages))
            dims += [Dim(ENCODER_TOKENS, 1, encoder.max_length)] * bool(encoder.token_limit)
        return (*dims, *[Dim(STATE_SLOTS, 1, _MOST_SLOTS)] * bool(self.decoder.state_elements))

    def exported(self, progress: _Progress) -> list[ExportedEntry]:
        """Settles `chunk`; with 1 there is no prefill. What is too short for it goes through the decoding step."""
        prefill = self._step(PREFILL, 1, TOKENS, LOGITS)
        others = [self._step(DECODE, SEQUENCES, 1, SEQUENCES), *([self._encoding()] if self.decoder.encoder else [])]
        if not (self.decoder.cache and self.decoder.state_elements):
            return self._exported([prefill, *others], progress)
        entries = self._exported(others, progress)
        choices = [(2, self.chunk)] * self.decoder.cache.only_convolves + [(min(self.chunk, _FIXED_CHUNK),) * 2]
        for fewest, most in choices if self.chunk > 1 else ():
            self._fewest_tokens, self.chunk = fewest, most
            with contextlib.suppress(CompileError):
                translate(first := self._exported([prefill], progress), self.dims, self._request.operators)
                return first + entries
        self.chunk = 1
        return entries

    def _exported(self, entries: list[EntryRequest], progress: _Progress) -> list[ExportedEntry]:
        # Capture tries each dim at its largest, and the model never sees the size of a pool.
        dims = tuple(
            replace(dim, max=_TRACED_POOL) if dim.name in (CACHE_PAGES, STATE_SLOTS) else dim for dim in self.dims
        )
        exported = exported_entries(self._model, replace(self._request, dims=dims, entries=tuple(entries)), progress)
        for entry in exported:  # the attention that we replaced has left its masks and scores
            entry.program.graph.eliminate_dead_code()
            entry.program.graph_module.recompile()
        return exported

    def _step(self, name: str, sequences: str | int, tokens: str | int, rows: str) -> EntryRequest:
        """`runtime/generator_steps.c` knows the inputs by these names."""
        shapes: dict[str, tuple[str | int, ...]] = {"tokens": (sequences, tokens), "starts": (sequences,)}
        shapes |= {"table": (sequences, TABLE_PAGES), "cache": (CACHE_PAGES, self.decoder.page_elements)}
        if name == PREFILL:
            shapes["wanted"] = (rows,)
        if self.decoder.encoder:
            shapes |= {"encoder_table": (sequences, ENCODER_PAGES), "encoder_lengths": (sequences,)}
        if self.decoder.state_elements:
            shapes |= {"slots": (sequences, 2), "state": (STATE_SLOTS, self.decoder.state_elements)}
        if self._rules:
            shapes["rules"] = (rows,)

        def step(model: Any, *tensors: Tensor) -> Tensor:
            given = dict(zip(shapes, tensors, strict=True))
            logits = self.decoder.step(model, given)
            return self._rules.applied(logits, given["rules"]) if self._rules else logits

        ranges = {"tokens": (0, self.generation.token_limit - 1), "wanted": (0, 1), "encoder_lengths": (1, 1)}
        return _entry(name, shapes, {"cache", "state"}, ranges, "logits", step)

    def _encoding(self) -> EntryRequest:
        encoder = self.decoder.encoder
        assert encoder
        shapes: _Shapes = {
            encoder.input: (1, ENCODER_TOKENS) if encoder.token_limit else (1, *encoder.shape),
            "encoder_table": (ENCODER_PAGES,),
            "cache": (CACHE_PAGES, self.decoder.page_elements),
        }
        floats = {"cache"} if encoder.token_limit else {"cache", encoder.input}
        ranges = {encoder.input: (0, encoder.token_limit - 1) if encoder.token_limit else (-1, 1)}
        return _entry(ENCODE, shapes, floats, ranges, "keys", self.decoder.encode)

    @deep_recursion()
    def described(self, graph: Graph) -> Graph:
        functions = tuple(self._finished(each) if each.name in STEPS else each for each in graph.functions)
        return replace(graph, functions=functions, generation=self.generation)

    def _finished(self, function: Function) -> Function:
        if state := [node.name for node in function.nodes if node.operation is Source("state")]:
            raise CannotGenerate(self._model, f"all its sequences would share the state {state[0]}")
        try:
            return with_own_lengths(function, "input starts")
        except Unsupported as reason:
            raise CannotGenerate(self._model, f"it needs {reason}") from None


def _entry(
    name: str,
    shapes: _Shapes,
    floats: set[str],
    ranges: Mapping[str, tuple[float, float]],
    output: str,
    function: Callable[..., torch.Tensor],
) -> EntryRequest:
    tensors = tuple(
        TensorInput(key, "float32" if key in floats else "int64", tuple(map(_extent, shape)))
        for key, shape in shapes.items()
    )
    drawn = {key: ranges.get(key, (0, 0)) for key in shapes}
    return EntryRequest(name, name, tensors, {}, drawn, (output,), function=function)


def _extent(size: str | int) -> Extent:
    return Extent(size, 1, 0) if isinstance(size, str) else Extent(None, 1, size)
