"""What a build concludes about rows and padding."""

import json

import pytest
import torch
from support.modules import export_module
from torch import nn


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer, self.window = function, nn.Linear(4, 4), nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x, attention_mask):
        return self.function(self, self.layer(x), attention_mask[..., None])


CASES = {
    "masked mean": (lambda s, x, m: (x, (x * m).sum(1) / m.sum(1).clamp(min=1)), "padded"),
    "square of lengths": (lambda s, x, m: x @ x.mT, "padded"),
    "mean that sees padding": (lambda s, x, m: x.mean(1) * m[:, 0], "batched"),
    "window over the end": (lambda s, x, m: s.window(x.mT).mT * m, "batched"),
    "weak mask": (lambda s, x, m: ((x + (m - 1) * 8).softmax(1) * x).sum(1), "batched"),
    "last token": (lambda s, x, m: (x * m)[:, -1], "batched"),
    "long texts differ": (lambda s, x, m: x * m * (1 + x.shape[1] // 60), "batched"),
    "batch statistics": (lambda s, x, m: x * m - x.mean(0), "alone"),
    "rare rescaling": (lambda s, x, m: torch.where(x.abs().max() > 1e4, x / 2, x) * m, "alone"),
    "rows reversed": (lambda s, x, m: x.flip(0) * m, "alone"),
    "row's number": (lambda s, x, m: x * m + torch.arange(x.shape[0])[:, None, None], "alone"),
    "large batches differ": (lambda s, x, m: x * m * (1 + x.shape[0] // 12), "alone"),
    "rarely another row": (lambda s, x, m: x[torch.arange(x.shape[0]) * (x[:, 0, 0] < 1e4)] * m, "alone"),
    "pairs of rows": (lambda s, x, m: (x * m)[:, 0] @ x[:, 0].T, "alone"),
}


@pytest.mark.parametrize("name", CASES)
def test_verdict(name, tmp_path):
    function, wanted = CASES[name]
    inputs = {"x": ("float32", ["batch", "seq", 4]), "attention_mask": ("int64", ["batch", "seq"], (0, 1))}
    export_module(Net(function), tmp_path, inputs, {"batch": (1, 16), "seq": (1, 64)})
    found = json.loads((tmp_path / "batching.json").read_text())["forward"]
    assert ("padded" if "padding" in found else "batched" if "batch_dim" in found else "alone") == wanted, found
