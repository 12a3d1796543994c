"""Models whose sizes come from their data, and an FX pass."""

import torch
from torch import nn


class Shortlist(nn.Module):
    """Scores the items that a mask keeps, and marks as many leading slots as there are such items."""

    def __init__(self, width=64):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1), nn.ReLU())

    def forward(self, items, keep):
        kept = items[keep]
        return self.score(kept.half().float())[:, 0], torch.arange(items.shape[0]) < kept.shape[0]


class SlidingWindows(nn.Module):
    """Projects every window of the first `count` frames. Neighbouring windows overlap in memory."""

    def __init__(self, width=8192, window=32):
        super().__init__()
        self.window, self.project = window, nn.Linear(width, 16, dtype=torch.bfloat16)

    def forward(self, frames, count):
        windows, width = count.item(), frames.shape[1]
        torch._check(windows >= 1)
        torch._check(windows <= frames.shape[0] - self.window + 1)
        return self.project(frames.as_strided((windows, self.window, width), (width, width, 1)))


def tanh_gelu(module):
    """Replaces each GELU with its approximation."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default):
        node.kwargs = {"approximate": "tanh"}
