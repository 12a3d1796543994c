"""Runs an entry's concurrent requests together, as far as its build has shown that to be harmless.

Nothing waits for a batch to fill: a call takes what has queued up during the one before it. While more is
queued than one call takes, a CPU runs two calls at once, each on half its threads. A call's threads all wait for one
that the event loop has displaced, so this halves what the work of HTTP costs the model.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from buildtool.errors import Error
from buildtool.loader import Dim, Entry, Model, bfloat16
from buildtool.serving import metrics

Tensors = dict[str, np.ndarray]  # bfloat16 as its bits

_IDLE_SECONDS = 2.0  # after which the thread ends
_LONGEST_SEARCH = 256  # jobs


@dataclass(frozen=True)
class _Costs:
    call: int  # what a call costs by itself, in tokens: a job joins a batch if it adds less padding than that
    most_tokens: int  # beyond which a batch is no quicker for each token
    step: int  # lengths are rounded up to this, since each shape has a CUDA graph of its own


_CPU, _GPU = _Costs(8, 1024, 1), _Costs(1024, 32768, 16)


@dataclass(eq=False)
class _Job:
    inputs: Tensors
    outputs: Sequence[str]
    future: asyncio.Future[Tensors]
    key: Hashable = None  # equal for jobs that can share a call. None runs alone
    rows: int = 1
    length: int = 0


class Batcher:
    def __init__(self, model: Model, entry: Entry, described: dict[str, Any], threads: int = 1) -> None:
        """`described` is the entry in the manifest, and `threads` are those that a call has."""
        self._model, self._threads = model, threads
        self.entry, self._costs = entry, _CPU if model.device == "cpu" else _GPU
        self._batch: Dim | None = model.dims.get(described.get("batch_dim", ""))
        self.pad_values: dict[str, int] = described.get("padding", {}).get("values", {})
        self._mask: str = described.get("padding", {}).get("mask", "")
        self._length: Dim | None = model.dims.get(described.get("padding", {}).get("dim", ""))
        padded = self._length and self._length.name
        self._padded_axes = {info.name: [extent == padded for extent in info.shape] for info in entry.outputs}
        self._halves = {info.name for info in entry.inputs if info.dtype == "bfloat16"}
        self._rows_seen = metrics.batch_rows.labels(model.name)
        self._queue: list[_Job] = []
        self._changed = threading.Condition()
        self._most_lanes = 2 if self._costs is _CPU and threads > 1 and self._batch else 1
        self._lanes = self._taken = 0  # its threads; and how much of the CPU their calls have, in lanes

    @property
    def most_rows(self) -> int:
        return self._batch.max if self._batch else 1

    def submit(self, requests: Sequence[Tensors], outputs: Sequence[str]) -> list[asyncio.Future[Tensors]]:
        """A job whose future is cancelled before its turn never runs."""
        loop = asyncio.get_running_loop()
        jobs = [self._classified(_Job(inputs, outputs, loop.create_future())) for inputs in requests]
        with self._changed:
            while self._lanes < min(self._most_lanes, len(self._queue) + len(jobs)):
                threading.Thread(target=self._work, args=(loop,), name="batcher", daemon=True).start()
                self._lanes += 1
            self._queue += jobs
            if self._taken < self._most_lanes:
                self._changed.notify()
        return [job.future for job in jobs]

    def warm_up(self) -> None:
        """On a GPU, a workspace that grows drops every CUDA graph."""
        if self._costs is _GPU and self._batch:
            shapes = {info.name: list(info.max_shape) for info in self.entry.inputs}
            rows = min(self._batch.max, max(self._costs.most_tokens // (self._length.max if self._length else 1), 1))
            with contextlib.suppress(Error, TypeError):
                kinds = {info.name: info.dtype.replace("bfloat", "uint") for info in self.entry.inputs}
                self._call(
                    self.entry, {name: np.ones((rows, *shape[1:]), kinds[name]) for name, shape in shapes.items()}
                )

    def _classified(self, job: _Job) -> _Job:
        """Whatever the library might refuse for its shapes runs alone, and so gets the library's own error."""
        inputs, dim = job.inputs, self._length
        if self._batch is None or any(inputs[info.name].ndim != len(info.shape) for info in self.entry.inputs):
            return job
        rows = {len(tensor) for tensor in inputs.values()}
        if len(rows) > 1 or not 0 < min(rows) <= self._batch.max:
            return job
        lengths = {inputs[name].shape[1] for name in self.pad_values}
        # Attention over a row without tokens spreads over all of it, and so would see the padding.
        if dim and len(lengths) == 1 and (length := min(lengths)) and inputs[self._mask][:, 0].all():
            job.length = length if dim.min <= length <= dim.max and not length % dim.multiple_of else 0
        ragged = self.pad_values if job.length else ()
        shapes = tuple(inputs[info.name].shape[2 if info.name in ragged else 1 :] for info in self.entry.inputs)
        job.key, job.rows = shapes, min(rows)
        return job

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        @functools.cache
        def entry_with(share: int) -> Entry:
            if share == self._most_lanes:
                return self.entry
            return self._model.context(threads=self._threads // 2).entries[self.entry.name]

        while turn := self._next_turn():
            jobs, share = turn
            results = self._run(functools.partial(entry_with, share), jobs)
            with self._changed:
                self._taken -= share
            with contextlib.suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(_deliver, jobs, results)
            del turn, jobs, results

    def _next_turn(self) -> tuple[list[_Job], int] | None:
        """A batch, and its share of the CPU."""

        def can_start() -> bool:
            self._queue = [job for job in self._queue if not job.future.cancelled()]
            return bool(self._queue) and self._taken < self._most_lanes

        with self._changed:
            if not self._changed.wait_for(can_start, _IDLE_SECONDS):
                self._lanes -= 1
                return None
            jobs = self._next_batch()
            share = 1 if self._taken or (self._queue and self._lanes > 1) else self._most_lanes
            self._taken += share
            if self._queue:
                self._changed.notify()
            return jobs, share

    def _next_batch(self) -> list[_Job]:
        """The oldest job, with those whose lengths are nearest to its own."""
        queue = self._queue
        first, costs = queue[0], self._costs
        chosen, rows, length = [first], first.rows, first.length
        alike = [job for job in queue[1:_LONGEST_SEARCH] if job.key == first.key is not None]
        for job in sorted(alike, key=lambda job: abs(job.length - first.length)):
            more, longer = rows + job.rows, max(length, job.length)
            padding = more * longer - rows * length - job.rows * job.length
            if more <= self.most_rows and more * longer <= costs.most_tokens and padding <= costs.call:
                chosen.append(job)
                rows, length = more, longer
        self._queue = [job for job in queue if job not in chosen]
        return chosen

    def _run(self, entry: Callable[[], Entry], jobs: list[_Job]) -> list[Tensors | Exception]:
        try:
            outputs = self._call(entry(), self._joined(jobs))
            self._rows_seen.observe(sum(job.rows for job in jobs))
            starts = np.cumsum([0, *(job.rows for job in jobs)])
            return [self._part(outputs, job, int(start)) for job, start in zip(jobs, starts, strict=False)]
        except Exception as error:
            # One bad index fails a whole call.
            return [error] if len(jobs) == 1 else [result for job in jobs for result in self._run(entry, [job])]

    def _call(self, entry: Entry, inputs: Tensors) -> Tensors:
        return entry(**inputs | {name: bfloat16(inputs[name]) for name in self._halves})

    def _joined(self, jobs: list[_Job]) -> Tensors:
        length = max(job.length for job in jobs)
        if length and self._length and self._length.multiple_of == 1:
            length = min(length + -length % self._costs.step, self._length.max)
        if len(jobs) == 1 and jobs[0].length == length:
            return jobs[0].inputs
        joined, rows = {}, sum(job.rows for job in jobs)
        for name, like in jobs[0].inputs.items():
            if not length or name not in self.pad_values:
                joined[name] = np.concatenate([job.inputs[name] for job in jobs])
                continue
            joined[name], start = np.full((rows, length, *like.shape[2:]), self.pad_values[name], like.dtype), 0
            for job in jobs:
                joined[name][start : start + job.rows, : job.length] = job.inputs[name]
                start += job.rows
        return joined

    def _part(self, outputs: Tensors, job: _Job, start: int) -> Tensors:
        """Copies, since a view would keep the whole batch alive for as long as a slow client."""
        if job.key is None:
            return {name: outputs[name] for name in job.outputs}
        parts = {}
        for name in job.outputs:
            rest = (
                slice(job.length if is_padded and job.length else None) for is_padded in self._padded_axes[name][1:]
            )
            parts[name] = outputs[name][(slice(start, start + job.rows), *rest)].copy()
        return parts


def _deliver(jobs: list[_Job], results: list[Tensors | Exception]) -> None:
    for job, result in zip(jobs, results, strict=True):
        if not job.future.done():
            job.future.set_exception(result) if isinstance(result, Exception) else job.future.set_result(result)
