"""Adds a prefetch of a kernel's tensor maps to its PTX, which Triton has no way to say."""

from __future__ import annotations

import re

_PARAMETER = re.compile(r"\.param \.align \d+ \.b8 (\w+)\[128\]")
_WAIT = "griddepcontrol.wait;"
_OPENING = (
    ".reg .b64 %bt_map; .reg .b32 %bt_thread; .reg .pred %bt_first; "
    "mov.u32 %bt_thread, %tid.x; setp.eq.u32 %bt_first, %bt_thread, 0;"
)
_PREFETCH = " mov.b64 %bt_map, {}; cvta.param.u64 %bt_map, %bt_map; @%bt_first prefetch.tensormap [%bt_map];"


def with_tensor_maps_prefetched(ptx: str) -> str:
    """Before PDL's wait, so that the first TMA load after it need not wait for its map as well."""
    before, wait, after = ptx.partition(_WAIT)
    prefetches = "".join(map(_PREFETCH.format, _PARAMETER.findall(before)))
    return f"{before}{{ {_OPENING}{prefetches} }} {wait}{after}" if wait and prefetches else ptx
