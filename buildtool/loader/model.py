"""Models, contexts and entries: what a Python caller holds."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from buildtool.errors import Error
from buildtool.loader import abi, generation
from buildtool.loader.arguments import INT32_MAX, integer
from buildtool.loader.calls import ContextHandle, ForkSafeLock, ModelHandle
from buildtool.loader.library import Library, Signature

_REENTERED = "a signal handler cannot use the context whose call it interrupted, except to cancel it"
_SPARE_SECONDS = 1.0  # for which a context that a burst of callers left behind may go unused


class _OneContext:
    """Callers share one context, under a lock."""

    def __init__(self, model: ModelHandle, options: abi.ContextOptions) -> None:
        self.model, self._options = model, options
        self._state_from: int | None = model.weights.checksum  # the archive that has the state, until a call
        self._context = ContextHandle(model, options)
        # If a call was under way at a fork, C refuses the child's context as busy.
        self._mutex = ForkSafeLock()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.model.library.has_state and self._state_from != self.model.weights.checksum:
            raise Error(
                "a pickled copy starts from the model's initial state, but this state has been through a call or is "
                "from earlier weights; call reset() first"
            )
        return _OneContext, (self.model, self._options)

    def run(self, signature: Signature, values: Sequence[Any], seconds: Any = None) -> dict[str, Any]:
        mutex = self._mutex
        with mutex.lock:
            if mutex.is_in_use:
                raise Error(_REENTERED)
            try:
                mutex.is_in_use, self._state_from = True, None
                return self._context.run(signature, values, seconds)
            finally:
                mutex.is_in_use = False

    def reset(self) -> None:
        with self._mutex.lock:
            if self._mutex.is_in_use:
                raise Error(_REENTERED)
            checksum = self.model.weights.checksum
            self.model.library.call("context_reset", self._context.pointer)
            self._state_from = checksum

    def cancel(self) -> None:
        self._context.cancel()

    def trim(self) -> None:
        """The context holds the state, and so it stays."""


class _ManyContexts:
    """Each caller takes an idle context, or makes another. For models without state."""

    def __init__(self, model: ModelHandle, options: abi.ContextOptions) -> None:
        self.model, self._options = model, options
        self._all: list[ContextHandle] = []
        self._idle: list[ContextHandle] = []
        self._timer: threading.Timer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _ManyContexts, (self.model, self._options)

    def run(self, signature: Signature, values: Sequence[Any], seconds: Any = None) -> dict[str, Any]:
        try:
            context = self._idle.pop()
        except IndexError:
            self._all.append(context := ContextHandle(self.model, self._options))
            if not (self._timer and self._timer.is_alive()):
                self._watch_spares()
        try:
            return context.run(signature, values, seconds)
        finally:
            context.was_used = True
            self._idle.append(context)

    def reset(self) -> None:
        """There is no state to reset."""

    def cancel(self) -> None:
        for context in tuple(self._all):
            context.cancel()

    def trim(self) -> None:
        self._drop(list(self._idle))

    def _drop(self, contexts: list[ContextHandle]) -> None:
        while contexts:
            with contextlib.suppress(ValueError):  # a caller has just taken it
                self._idle.remove(contexts[-1])
                self._all.remove(contexts[-1])
            contexts.pop()

    def _watch_spares(self) -> None:
        """A timer runs only while there are several contexts, and does not keep the model alive."""
        self._timer = None
        if len(self._all) > 1:
            check = weakref.WeakMethod(self._drop_spares)
            self._timer = threading.Timer(_SPARE_SECONDS, lambda: (method := check()) and method())
            self._timer.daemon = True
            with contextlib.suppress(RuntimeError):  # the system has no more threads, or Python is exiting
                self._timer.start()

    def _drop_spares(self) -> None:
        count = len(self._all)
        self._drop([context for context in self._idle[:-1] if not context.was_used])
        for context in tuple(self._all):
            context.was_used = False
        if len(self._all) < count:
            _return_freed_memory()
        self._watch_spares()


def _return_freed_memory() -> None:
    """glibc keeps what was freed in the middle of a heap."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


class Entry:
    """An entry point. Call it with the inputs, by name or in order, to get a dict of the outputs."""

    def __init__(self, signature: Signature, contexts: _OneContext | _ManyContexts) -> None:
        self.name = signature.name
        self.inputs = signature.inputs
        self.outputs = signature.outputs
        self._signature = signature
        self._names = tuple(info.name for info in signature.inputs)
        self._run = contexts.run

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{info.name}: {info.dtype}[{', '.join(map(str, info.shape))}]" for info in infos)
            for infos in (self.inputs, self.outputs)
        )
        return f"{self.name}({inputs}) -> {outputs}"

    def __call__(self, /, *ordered: Any, **named: Any) -> dict[str, Any]:
        return self._run(self._signature, self._arrange(ordered, named))

    def profile(self, /, *ordered: Any, **named: Any) -> list[tuple[str, float]]:
        """Runs once, and returns each kernel launch's name and its time in seconds."""
        launches = self._signature.launches
        seconds = (ctypes.c_double * len(launches))()
        self._run(self._signature, self._arrange(ordered, named), seconds)
        return list(zip(launches, seconds, strict=True))

    def _arrange(self, ordered: tuple[Any, ...], named: dict[str, Any]) -> Sequence[Any]:
        names = self._names
        if len(ordered) + len(named) == len(names):
            if not named:
                return ordered
            try:
                return (*ordered, *map(named.__getitem__, names[len(ordered) :]))
            except KeyError:
                pass
        raise Error(f"{self._mistake(len(ordered), named)}; {self.name} takes {', '.join(names) or 'no inputs'}")

    def _mistake(self, ordered: int, named: dict[str, Any]) -> str:
        for name in named:
            if name not in self._names:
                return f"there is no input '{name}'"
            if name in self._names[:ordered]:
                return f"input '{name}' was given twice"
        missing = [name for name in self._names[ordered:] if name not in named]
        return f"input '{missing[0]}' is missing" if missing else f"{ordered} inputs are too many"


class Context:
    """A workspace and a copy of the model's state. Calling it calls `forward`, or the only entry."""

    def __init__(self, library: Library, contexts: _OneContext | _ManyContexts) -> None:
        self._contexts = contexts
        self.entries = {signature.name: Entry(signature, contexts) for signature in library.signatures}
        self._default = next(iter(self.entries.values())) if len(self.entries) == 1 else self.entries.get("forward")

    def __call__(self, /, *ordered: Any, **named: Any) -> dict[str, Any]:
        entry = self._default
        if not self.entries:
            raise Error("this package only generates text; call generate(), stream() or sequence()")
        if entry is None:
            raise Error(f"this model has several entries ({', '.join(self.entries)}); call one through .entries[name]")
        return entry._run(entry._signature, entry._arrange(ordered, named))

    def reset(self) -> None:
        """Returns the state to the model's initial values."""
        self._contexts.reset()

    def cancel(self) -> None:
        """Makes the calls that are running raise `CancelledError`. For another thread, or a signal handler."""
        if not self._contexts.model.library.can_cancel:
            raise Error("this package was built before calls could be cancelled; rebuild it")
        self._contexts.cancel()


class Model(Context):
    """A loaded package. Any thread may call it. Its memory is released when nothing refers to it any more."""

    def __init__(self, name: str, handle: ModelHandle, cache_tokens: int = 0) -> None:
        library = handle.library
        super().__init__(library, (_OneContext if library.has_state else _ManyContexts)(handle, abi.ContextOptions()))
        self._handle = handle
        self.name = name
        self.version = library.version
        self.target = library.target
        self.precision = library.precision
        self.dims = library.dims
        self.has_state = library.has_state
        self.device = f"cuda:{handle.device}" if library.on_gpu else "cpu"
        self.generation = library.generation
        self.encoder_input = library.encoder_input if library.generation else None
        self._generator = generation.Generator(handle, cache_tokens) if library.generation else None
        steps = library.steps if library.generation else ()
        self.steps = {step.name: Entry(step, self._contexts) for step in steps}  # the generator's own, to profile

    def __repr__(self) -> str:
        return f"<Model {self.name} {self.version}, {self.target}, {self.precision}>"

    def context(self, seed: int = 0, threads: int | None = None) -> Context:
        """A context of its own, which starts from the model's initial state."""
        options = abi.ContextOptions(seed=integer("seed", seed, 0, 2**64 - 1), threads=_threads(threads))
        return Context(self._handle.library, _OneContext(self._handle, options))

    def trim(self) -> None:
        """Frees the workspaces and threads that no call is using, and the KV cache if no sequence is open."""
        self._contexts.trim()
        if self._generator:
            self._generator.trim()
        _return_freed_memory()

    def update_weights(self, path: str | os.PathLike[str]) -> None:
        """Switches to the archive of the same recipe, built from another checkpoint. Running calls keep the old."""
        self._handle.update_weights(as_path(path))

    def generate(
        self,
        prompts: Iterable[Iterable[int]] | None = None,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Iterable[int] | None = None,
        stop: Iterable[int] | None = None,
        **encoder_inputs: Any,
    ) -> list[list[int]]:
        """The new tokens for each prompt. Calls from several threads share steps.

        An encoder-decoder takes a row of its encoder's inputs for each, and needs no prompts.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return self._generating.generate(prompts, encoder_inputs, max_new_tokens=max_new_tokens, stop=stop, **sampling)

    def stream(
        self,
        prompt: Iterable[int] | None = None,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
        **encoder_inputs: Any,
    ) -> Iterator[int]:
        """Like `generate` for one prompt, a token at a time. Dropping the iterator ends the request."""
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return self._generating.stream(prompt, encoder_inputs, max_new_tokens=max_new_tokens, stop=stop, **sampling)

    def sequence(self, **encoder_inputs: Any) -> generation.Sequence:
        """An empty sequence, for callers who choose the tokens themselves. An encoder runs here."""
        return self._generating.sequence(encoder_inputs)

    def step(self, sequences: Iterable[generation.Sequence], tokens: Iterable[int]) -> Any:
        """Appends one token to each sequence in a shared step, and returns a row of logits for each."""
        return self._generating.step(sequences, tokens)

    @property
    def _generating(self) -> generation.Generator:
        if self._generator is None:
            raise Error(generation.why_no_generation(self.name))
        return self._generator


def open_model(
    library: Path,
    weights: Path,
    name: str,
    threads: int | None = None,
    device: object = None,
    check_weights: bool = False,
    cache_tokens: int | None = None,
) -> Model:
    """Loads a library and its weights without a manifest. `name` is the package's."""
    kind, number = parse_device(device)
    options = abi.ModelOptions(threads=_threads(threads), device=number, check_weights=bool(check_weights))
    code = Library(as_path(library), name)
    if kind not in (None, "cuda" if code.on_gpu else "cpu"):
        raise Error(f"device is {device}, but this package was built for {code.target}")
    if cache_tokens is not None and not code.generation:
        raise Error(f"cache_tokens is for packages that generate text, and {name} does not")
    limit = 0 if cache_tokens is None else integer("cache_tokens", cache_tokens, 1, 2**62)
    return Model(name, ModelHandle(code, as_path(weights), options), limit)


def parse_device(device: object) -> tuple[Literal["cpu", "cuda"] | None, int]:
    """`cpu`, `cuda` or None for either, and the GPU's number."""
    if device is None:
        return None, 0
    match = re.fullmatch(r"cpu|cuda|(?:cuda:)?([0-9]{1,9})", str(device))
    if match is None:
        raise Error(f"device must be 'cpu', 'cuda', 'cuda:N' or a GPU's number, not {device!r}")
    return "cpu" if match[0] == "cpu" else "cuda", int(match[1] or 0)


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise Error(f"{path!r} is not a path")
    return Path(os.path.expanduser(path))


def _threads(threads: int | None) -> int:
    return 0 if threads is None else integer("threads", threads, 1, INT32_MAX)
