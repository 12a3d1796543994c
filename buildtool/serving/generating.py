"""Runs a package's generations. The library batches them step by step; each has a thread here that waits on it."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any

from buildtool.serving import metrics


class Streams:
    def __init__(self, name: str, most: int) -> None:
        """No more than `most` hold a thread and pages. The others wait their turn."""
        self._places, self._running = asyncio.Semaphore(most), metrics.sequences.labels(name)

    async def merged(self, sources: Sequence[Iterable[Any]]) -> AsyncGenerator[tuple[int, Any], None]:
        """Each source's items with its number, and then None for it. Closing this ends them all after their step."""
        arrived: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        abandoned = threading.Event()
        starter = asyncio.create_task(self._start_all(sources, arrived, abandoned))
        try:
            for _ in sources:
                while (event := await arrived.get())[1] is not None:
                    if isinstance(event[1], Exception):
                        raise event[1]
                    yield event
                yield event
        finally:
            abandoned.set()
            starter.cancel()

    async def _start_all(
        self, sources: Sequence[Iterable[Any]], arrived: asyncio.Queue[tuple[int, Any]], abandoned: threading.Event
    ) -> None:
        loop = asyncio.get_running_loop()

        def finish(number: int, outcome: Exception | None) -> None:
            self._places.release()
            self._running.dec()
            arrived.put_nowait((number, outcome))

        def pump(number: int) -> None:
            outcome = None
            try:
                with contextlib.closing(iter(sources[number])) as items:  # type: ignore[type-var]
                    for item in items:
                        if abandoned.is_set():
                            break
                        if item != "":
                            loop.call_soon_threadsafe(arrived.put_nowait, (number, item))
            except Exception as error:
                outcome = error
            with contextlib.suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(finish, number, outcome)

        for number in range(len(sources)):
            await self._places.acquire()
            self._running.inc()
            try:
                threading.Thread(target=pump, args=(number,), name="generation", daemon=True).start()
            except RuntimeError as error:  # the system has no more threads
                finish(number, error)
