"""How many cores this process can keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(system: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer under a cgroup's CPU quota."""
    return min([len(os.sched_getaffinity(0)), *_quotas(system)])


def _quotas(system: Path) -> Iterator[int]:
    """Of this process's cgroups and of their ancestors. In a container, only the root may be there to read."""
    try:
        lines = (system / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        inside = Path(group.lstrip("/"))
        for folder in (inside, *inside.parents):
            with contextlib.suppress(OSError, ValueError):  # version 2 spells no quota as "max", and version 1 as -1
                quota, period = map(int, " ".join((system / mount / folder / f).read_text() for f in files).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)  # unlike the runtime's threads, compilers don't spin
