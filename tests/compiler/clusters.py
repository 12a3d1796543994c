"""Triton's interpreter runs one block at a time. So a kernel in clusters runs twice, and at first it only sends."""

import contextlib
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import interpreter_builder

from compiler.gluon import tensor

_END = 1 << 18  # of shared memory


class DistributedSharedMemory:
    """Stands in for the PTX of `device/clusters.py`."""

    def runs(self, size):
        self.size, self.rooms, self.is_sending = size, {}, True
        with contextlib.ExitStack() as stack:
            for store in ("create_masked_store", "create_atomic_rmw") if size > 1 else ():
                stack.enter_context(patch.object(interpreter_builder, store, lambda *_, **__: None))
            yield from range(size > 1)
        self.is_sending = False
        yield 1

    def open_room(self, expected):
        self.expected = int(expected)
        return tl.full((), _END - 8, tl.int32)

    def send(self, blocks, barrier, addresses, *sums):
        first = interpreter_builder.grid_idx[0] // self.size * self.size
        quads = np.stack([each.handle.data.view(np.int32) for each in sums], -1).reshape(-1, 4)
        for block, address, quad in zip(blocks.handle.data.flat, addresses.handle.data.flat, quads, strict=True):
            assert 0 <= block < self.size and address % 16 == 0 and _END - 128 - self.expected <= address < _END - 16
            if self.is_sending:
                self.rooms.setdefault(first + block, {})[address] = quad

    def await_sums(self, barrier):
        self.room = self.rooms.get(interpreter_builder.grid_idx[0], {})
        assert self.is_sending or 16 * len(self.room) == self.expected
        return barrier

    def receive(self, addresses):
        quads = [np.zeros(4, np.int32) if self.is_sending else self.room[at] for at in addresses.handle.data.flat]
        return [tensor(each.reshape(addresses.handle.data.shape), tl.int32) for each in np.transpose(quads)]
