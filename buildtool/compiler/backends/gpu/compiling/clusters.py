"""Makes a kernel's blocks start as thread block clusters, which Triton offers only for its own division of a tile."""

from __future__ import annotations

import re

ROOM_ALIGNMENT = 128
_THREADS = re.compile(r"^\.reqntid (\d+).*", re.MULTILINE)
_SENT_BYTES = 16  # by each thread, in each of `device/clusters.py`'s stores


def in_clusters(ptx: str, blocks: int, room_bytes: int) -> str:
    """A kernel that names its cluster's size needs nothing of its launch."""
    threads = _THREADS.search(ptx)
    assert threads
    # The receiver counts bytes, so it would wait for ever if Triton gave two threads the same sums to send.
    if ptx.count("st.async") * int(threads[1]) * _SENT_BYTES != room_bytes - ROOM_ALIGNMENT:
        raise RuntimeError("its cluster would not send each sum once")
    return f"{ptx[: threads.end()]}\n.explicitcluster\n.reqnctapercluster {blocks}{ptx[threads.end() :]}"
