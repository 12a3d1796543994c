"""Recurrent layers and scans, as loops whose count follows from the sizes."""

import pytest
import torch
from support.modules import compile_module
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_slices
from torch._higher_order_ops.scan import scan
from torch.nn.utils import rnn

from buildtool.compiler.ir.program import Bind, Enter
from buildtool.errors import Error
from operators.checking import check, randn


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 9, 2, batch_first=True, bidirectional=True, proj_size=3)
        self.gru, self.plain = nn.GRU(6, 7), nn.RNN(7, 4, bias=False, nonlinearity="relu")

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        z, last = self.gru(y.transpose(0, 1), c[:1, :, :7])
        return self.plain(z)[0], h, last


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_recurrent_layers_take_any_length(tmp_path, precision):
    torch.manual_seed(0)
    inputs = {"x": ("float32", ["batch", "time", 5])}
    built = compile_module(Layers(), tmp_path, inputs, {"batch": 4, "time": 300}, precision=precision)
    built.assert_matches_eager()
    (entry,) = built.program.entries
    assert len(entry.launches) < 70 and not any(isinstance(step, Bind | Enter) for step in entry.steps)


def test_a_loop_is_replayed_with_other_tensors(target):
    torch.manual_seed(0)
    calls = [[randn(length, 2, 4, seed=seed)] for seed, length in enumerate((3, 3, 1, 4))]
    check(nn.LSTM(4, 6), *([randn(3, 2, 4, seed=seed)] for seed in range(2)), target=target)

    def cumulative(x):
        return scan(lambda total, row: (total * 0.5 + row, (total - row).sin()), torch.ones(2, 4), x, reverse=True)

    check(cumulative, *calls, target=target, dynamic=[{0: "n"}], dims={"n": (1, 9)})


def test_associative_scan_and_map(target):
    def decay(x):
        def combine(early, late):
            return early[0] * late[0], late[0] * early[1] + late[1]

        return associative_scan(combine, (x.sigmoid(), x), 1, combine_mode="pointwise"), map_slices(torch.sin, x)

    check(decay, [randn(2, 5, 3)], [randn(2, 2, 3)], target=target, dynamic=[{1: "n"}], dims={"n": (2, 9)})


class Packed(nn.Module):
    def __init__(self, kind, total):
        super().__init__()
        self.layer, self.total = kind(3, 5, 2, bidirectional=True), total

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.clamp(max=x.shape[1]), batch_first=True, enforce_sorted=False)
        output, last = self.layer(packed)
        return rnn.pad_packed_sequence(output, True, -1.0, x.shape[1] if self.total else None), last, output.data


@pytest.mark.parametrize(("kind", "total"), [(nn.LSTM, True), (nn.GRU, False)])
def test_packed_sequences(tmp_path, kind, total):
    torch.manual_seed(0)
    inputs = {"x": ("float32", ["batch", "time", 3]), "lengths": ("int64", ["batch"], (1, 12))}
    built = compile_module(Packed(kind, total), tmp_path, inputs, {"batch": 6, "time": 20})
    built.assert_matches_eager()
    with pytest.raises(Error, match="lengths must be positive"):
        built.model(x=torch.ones(2, 4, 3), lengths=torch.tensor([3, 0]))
