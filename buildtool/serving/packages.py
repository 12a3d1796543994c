"""The packages that a server holds, and their replacement when they are rebuilt."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from buildtool import loader
from buildtool.cores import usable_cores
from buildtool.errors import Error, UsageError
from buildtool.formats.generation import GENERATE
from buildtool.loader.generation import why_no_generation
from buildtool.messages import shown, suggestion
from buildtool.package import contents, manifest, summary
from buildtool.serving import metrics
from buildtool.serving.batching import Batcher
from buildtool.serving.encoding import Encoder, takes_text
from buildtool.serving.generating import Streams
from buildtool.serving.http import Refusal
from buildtool.serving.settings import Settings
from buildtool.text import tokenizer

_TRIM_AFTER_SECONDS = 3.0
_log = logging.getLogger("buildtool")


class Served:
    """One load of a package. A request keeps the one that it began with."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        fields = manifest.read(folder)
        cache_tokens = settings.cache_tokens if "generation" in fields else None
        self.model = model = loader.load(folder, settings.threads, settings.device, cache_tokens=cache_tokens)
        if model.has_state:
            raise Error(f"{model.name} keeps state between calls, which its clients would share; it cannot be served")
        self.created = int((folder / manifest.FILE).stat().st_mtime)
        threads = min(settings.threads or fields["threads"] or usable_cores(), usable_cores())
        described = {entry["name"]: entry for entry in fields["entries"] if entry["name"] in model.entries}
        self.batchers = {name: Batcher(model, model.entries[name], entry, threads) for name, entry in described.items()}
        self.notes = [f"{name} is {summary.batching(entry)}" for name, entry in described.items()]
        self.streams = model.generation and Streams(model.name, model.generation.max_sequences)
        names = [*self.batchers] or [GENERATE]
        self.default_entry = "forward" if "forward" in names else names[0] if len(names) == 1 else None
        assets = folder / contents.ASSETS
        self._tokenizer = tokenizer.Tokenizer(assets) if (assets / tokenizer.FILE).is_file() else None
        for_text = [each for each in self.batchers.values() if self._tokenizer and takes_text(each)]
        self.encoders = [Encoder(model, each, self.require_tokenizer(), assets) for each in for_text]
        for batcher in self.batchers.values():
            batcher.warm_up()

    def require_tokenizer(self) -> tokenizer.Tokenizer:
        if self._tokenizer is None:
            raise Error(tokenizer.why_no_tokenizer(self.model.name))
        return self._tokenizer

    def require_generation(self) -> Streams:
        if not self.streams:
            raise Error(why_no_generation(self.model.name))
        return self.streams

    def encoder_with(self, output: str) -> Encoder | None:
        return next((encoder for encoder in self.encoders if output in encoder.widths), None)


class Slot:
    """A name, and whatever package its path holds now."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._path, self._settings = path, settings
        self._folder, self._state = self._look()
        self.served = Served(self._folder, settings)
        self.name = self.served.model.name
        self._in_hand, self._last_used = 0, 0.0
        metrics.in_hand.labels(self.name).set_function(lambda: self._in_hand)

    @contextlib.contextmanager
    def admitted(self) -> Iterator[Served]:
        """Only for the event loop's thread."""
        if self._in_hand >= self._settings.max_queue:
            raise Refusal(429, f"{self.name} is overloaded, with {self._in_hand} requests in hand; try again shortly")
        self._in_hand += 1
        try:
            yield self.served
        finally:
            self._in_hand -= 1
            self._last_used = time.monotonic()

    def trim_if_idle(self) -> None:
        if self._last_used and not self._in_hand and time.monotonic() - self._last_used > _TRIM_AFTER_SECONDS:
            self._last_used = 0.0
            gc.collect()  # an error's traceback may hold a package that has been replaced
            if self.served.model.device == "cpu":  # a GPU would have to capture its graphs again
                self.served.model.trim()

    def reload_if_changed(self) -> None:
        try:
            folder, state = self._look()
        except (Error, OSError):
            return  # it is being replaced
        if state == self._state:
            return
        self._state = state
        try:
            contents.check_files(folder, manifest.identity_in(manifest.read(folder)))
            served = Served(folder, self._settings)
            if served.model.name != self.name:
                raise Error(f"{shown(folder)} now holds {served.model.name}")
            if self._look()[1] != state:
                return  # it may be a mixture, and the next look loads it again
        except Exception as error:
            metrics.reloads.labels(self.name, "refused").inc()
            _log.warning("%s stays as it was: %s", self.name, error)
            return
        self.served, self._last_used = served, time.monotonic()
        metrics.reloads.labels(self.name, "loaded").inc()
        _log.info("reloaded %s %s", self.name, served.model.version)

    def _look(self) -> tuple[Path, object]:
        folder = loader.find_package(self._path, self._settings.precision, self._settings.device).resolve()
        statuses = [os.stat(folder / name) for name in contents.listing(folder)]
        return folder, [(each.st_ino, each.st_size, each.st_mtime_ns) for each in statuses]


class Packages:
    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self.slots: dict[str, Slot] = {}
        for path in paths:
            slot = Slot(path.expanduser(), settings)
            if self.slots.setdefault(slot.name, slot) is not slot:
                raise UsageError(f"two of the packages are named {slot.name}; serve each from a server of its own")

    def __getitem__(self, name: str) -> Slot:
        if name not in self.slots:
            message = f"there is no model '{name[:100]}'; {suggestion(name, self.slots, 'models')}"
            raise Refusal(404, message, "model", "model_not_found")
        return self.slots[name]
