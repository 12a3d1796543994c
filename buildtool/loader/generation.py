"""Text generation: sequences in the library's paged KV cache, and requests that share its steps."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import numbers
import os
import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from ctypes import byref, c_int32, c_void_p
from typing import Any, Self

import numpy as np

from buildtool.errors import Error, GenerationError
from buildtool.loader import abi
from buildtool.loader.arguments import INT32_MAX, integer
from buildtool.loader.calls import ForkSafeLock, ModelHandle
from buildtool.loader.encoder_inputs import as_tensor, batch_of_inputs, single_input
from buildtool.loader.library import when_collected

_TOKENS_PER_READ = 256
_STEPS_PER_READ = 8  # Python sees Ctrl-C only between reads


def why_no_generation(name: str) -> str:
    return f"{name} does not generate text; build it with 'generate' in its recipe"


class _GeneratorHandle:
    """Owns a `buildtool_generator`."""

    def __init__(self, model: ModelHandle, cache_tokens: int) -> None:
        options, self.pointer = abi.GeneratorOptions(cache_tokens=cache_tokens), c_void_p()
        model.library.call("generator_create", model.pointer, byref(options), byref(self.pointer))
        when_collected(self, model.library.call, "generator_destroy", self.pointer)


class Generator:
    """Its KV cache is made at its first use in each process."""

    def __init__(self, model: ModelHandle, cache_tokens: int) -> None:
        assert model.library.generation
        self.model, self.limits, self._cache_tokens = model, model.library.generation, cache_tokens
        self._made: dict[int, _GeneratorHandle] = {}  # by process
        self._creating = ForkSafeLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.model, self._cache_tokens)

    def trim(self) -> None:
        """An open sequence keeps the handle alive, and later ones must then share it."""
        with self._creating.lock:
            if os.getpid() in self._made:
                dropped = weakref.ref(self._made.pop(os.getpid()))
                if in_use := dropped():
                    self._made[os.getpid()] = in_use

    def sequence(self, encoder_inputs: Mapping[str, Any]) -> Sequence:
        return self._new_sequence(single_input(self.model.library.encoder_input, encoder_inputs))

    def _new_sequence(self, source: np.ndarray | None) -> Sequence:
        with self._creating.lock:
            if (handle := self._made.get(os.getpid())) is None:
                handle = self._made[os.getpid()] = _GeneratorHandle(self.model, self._cache_tokens)
        sequence = Sequence(self, handle, "sequence_create", handle.pointer)
        if source is not None:
            sequence._call("sequence_encode", byref(as_tensor(source)))
        return sequence

    def generate(
        self, prompts: Iterable[Any] | None, encoder_inputs: Mapping[str, Any], seed: Any = None, **settings: Any
    ) -> list[list[int]]:
        sources = batch_of_inputs(self.model.library.encoder_input, encoder_inputs)
        if prompts is None and sources is None:
            raise Error("give the prompts, as lists of token ids")
        prompts = [[]] * len(sources or ()) if prompts is None else prompts
        prompts = [_tokens(f"prompt {number}", prompt) for number, prompt in enumerate(prompts)]
        if sources is not None and len(sources) != len(prompts):
            raise Error(f"{self.limits.encoder_input} has {len(sources)} rows for {len(prompts)} prompts")
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise Error(f"there are {len(seeds)} seeds for {len(prompts)} prompts; give one, or one for each")
        requests = [_Request(prompt, seed=each, **settings) for prompt, each in zip(prompts, seeds, strict=True)]
        results: list[list[int]] = [[] for _ in prompts]
        streams: dict[int, tuple[Sequence, Iterator[int]]] = {}
        errors = {}
        # What an encoder gives takes pages while its request waits, so those start only a little ahead, and in a
        # cache of limited size not at all.
        ahead = len(requests) if sources is None else (1 if self._cache_tokens else 2) * self.limits.max_sequences
        with contextlib.ExitStack() as stack:
            for number in range(len(requests) + ahead):
                if started := streams.pop(number - ahead, None):
                    try:
                        with started[0]:
                            results[number - ahead].extend(started[1])
                    except Error as error:
                        errors[number - ahead] = error
                if number < len(requests):
                    try:
                        sequence = stack.enter_context(self._new_sequence(sources[number] if sources else None))
                        streams[number] = sequence, sequence._start(requests[number], _STEPS_PER_READ)
                    except Error as error:
                        errors[number] = error
        if errors:
            raise GenerationError(results, dict(sorted(errors.items())))
        return results

    def stream(self, prompt: Any, encoder_inputs: Mapping[str, Any], **settings: Any) -> Iterator[int]:
        prompt = [] if prompt is None and self.limits.encoder_input else prompt
        request, sequence = _Request(_tokens("the prompt", prompt), **settings), self.sequence(encoder_inputs)
        return _closing(sequence, sequence._start(request, 1))

    def step(self, sequences: Iterable[Sequence], tokens: Any) -> np.ndarray:
        members, tokens = list(sequences), _tokens("tokens", tokens)
        if len(members) != len(tokens) or any(getattr(each, "_generator", None) is not self for each in members):
            raise Error("a step takes sequences of this model, and one token for each")
        logits = np.empty((len(members), self.limits.vocabulary), np.float32)
        with contextlib.ExitStack() as stack:
            for member in sorted(members, key=id):
                stack.enter_context(member._lock)
            rows = zip(members, tokens[:, None], logits, strict=True)
            additions = (abi.Addition * len(members))(*(member._addition(token, row) for member, token, row in rows))
            self.model.library.call("append", additions, len(members))
        return logits


class Sequence:
    """Tokens in the KV cache. Its pages are released when it is closed, or when nothing refers to it any more."""

    def __init__(self, generator: Generator, cache: _GeneratorHandle | None, maker: str, source: c_void_p) -> None:
        self._cache = cache
        self._generator, self._library, self._handle = generator, generator.model.library, c_void_p()
        self._library.call(maker, source, byref(self._handle))
        self._lock = threading.RLock()  # so that no thread closes it during another's call
        self._release = weakref.finalize(self, self._library.call, "sequence_destroy", self._handle)
        self._release.atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise Error("a sequence cannot be pickled or copied; use fork(), or append its tokens to a new one")

    def __len__(self) -> int:
        length = c_int32()
        self._call("sequence_length", byref(length))
        return length.value

    def append(self, tokens: Any, all_logits: bool = False) -> np.ndarray:
        """Returns the logits for the next token; or with `all_logits`, a row of them after each of these."""
        tokens = _tokens("tokens", tokens)
        rows = (min(len(tokens), self._generator.limits.max_length),) if all_logits else ()
        logits = np.empty((*rows, self._generator.limits.vocabulary), np.float32)
        with self._lock:
            self._library.call("append", byref(self._addition(tokens, logits, all_logits)), 1)
        return logits

    def fork(self) -> Sequence:
        """A copy that shares the pages so far."""
        with self._lock:
            return Sequence(self._generator, self._cache, "sequence_fork", self._pointer)

    def truncate(self, length: int) -> None:
        self._call("sequence_truncate", integer("length", length, 0, INT32_MAX))

    def close(self) -> None:
        with self._lock:
            self._release()
            self._cache = None

    @property
    def _pointer(self) -> c_void_p:
        if not self._release.alive:
            raise Error("the sequence is closed")
        return self._handle

    def _call(self, name: str, *arguments: object) -> None:
        with self._lock:
            self._library.call(name, self._pointer, *arguments)

    def _addition(self, tokens: np.ndarray, logits: np.ndarray, all_logits: bool = False) -> abi.Addition:
        places = {"sequence": self._pointer, "tokens": tokens.ctypes.data, "logits": logits.ctypes.data}
        return abi.Addition(token_count=len(tokens), all_logits=bool(all_logits), **places)

    def _start(self, request: _Request, least: int) -> Iterator[int]:
        if request.wants_none:
            return iter(())
        self._call("sequence_start", byref(request.struct))
        tokens, count = (c_int32 * _TOKENS_PER_READ)(), c_int32()

        def read() -> list[int]:
            self._call("sequence_read", least, _TOKENS_PER_READ, tokens, byref(count))
            return tokens[: count.value]

        return itertools.chain.from_iterable(iter(read, []))


def _closing(sequence: Sequence, tokens: Iterator[int]) -> Iterator[int]:
    with sequence:
        yield from tokens


class _Request:
    """A `buildtool_request`, with the arrays that it points at."""

    def __init__(
        self,
        prompt: np.ndarray,
        max_new_tokens: int | None,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        stop: Any,
    ) -> None:
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature < 1e38:
            raise Error(f"temperature must be a number of 0 or more, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < ctypes.c_float(top_p).value <= 1):
            raise Error(f"top_p must be a number above 0 and at most 1, not {top_p!r}")
        stops = None if stop is None else _tokens("stop", [stop] if isinstance(stop, numbers.Integral) else stop)
        self._arrays = prompt, stops
        self.wants_none: bool = max_new_tokens == 0
        self.struct: abi.Request = abi.Request(
            token_count=len(prompt),
            tokens=prompt.ctypes.data,
            max_new_tokens=integer("max_new_tokens", max_new_tokens or 0, 0, INT32_MAX),
            temperature=temperature,
            top_k=integer("top_k", top_k or 0, 0, INT32_MAX),
            top_p=top_p or 0,
            seed=secrets.randbits(64) if seed is None else integer("seed", seed, 0, 2**64 - 1),
            stop=None if stops is None else stops.ctypes.data,
            stop_count=0 if stops is None else len(stops),
            forgets=True,
        )


def _tokens(name: str, values: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        array = np.array(values.tolist() if hasattr(values, "tolist") else list(values))
        if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size) and (array.astype(np.int32) == array).all():
            return array.astype(np.int32)
    raise Error(f"{name} must be a list of token ids, not {values!r:.80}")
