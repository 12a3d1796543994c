"""Watches a model while it runs in a worker, and reports what it read."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from buildtool.compiler.frontend.loading.user_code import ImportRecorder
from buildtool.compiler.frontend.request import ModelSource
from buildtool.tasks.reads.hooks import Hooks
from buildtool.tasks.reads.paths import PathSorter
from buildtool.tasks.reads.places import Places
from buildtool.tasks.reads.record import Reads
from buildtool.tasks.reads.trace import Event, Kind, Trace, mapped_code

_IN_A_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/")


@contextlib.contextmanager
def watching(source: ModelSource, root: Path, named: Iterable[str]) -> Iterator[tuple[ImportRecorder, Reads]]:
    """`Reads` is filled in as the block ends. Whatever is in `root` or under a `named` path counts, wherever it is."""
    reads, start = Reads(), os.getcwd()
    places = Places(source, [str(root), *named])
    libraries = set(mapped_code().values())
    trace = Trace()
    recorder = ImportRecorder(trace.paused)
    hooks = Hooks(recorder, reads, trace.environment)
    with recorder, hooks.installed():
        yield recorder, reads
    events, code = trace.finish(), mapped_code()
    places.opened_by_model = hooks.opened_by_model

    new_libraries = set(code.values()) - libraries
    for path in sorted(new_libraries | recorder.preloaded_files):
        status = os.stat(path)
        events.append(Event(Kind.READ, False, status.st_mode, status.st_ctime_ns, path, path))
    own_code = [span for span, path in code.items() if path in new_libraries and places.counts(path)]
    for event in events:
        if event.kind is Kind.VARIABLE and any(event.ctime in span for span in own_code):
            reads.variables.add(event.path)
    opened = (_IN_A_SNAPSHOT.search(event.path) for event in events if event.kind is Kind.READ and event.mode)
    reads.hub_commits = dict(sorted({(found[1].replace("--", "/"), found[2]) for found in opened if found}))
    sorter = PathSorter(reads, places, start, hooks.listed_by_importlib)
    sorter.add_all((event for event in events if event.kind is not Kind.VARIABLE), hooks.measured)
    reads.imports = sorted(recorder.searches, key=repr)
    reads.uses_cwd |= recorder.uses_cwd
