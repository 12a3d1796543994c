"""Recurrent layers and scans, as loops whose count follows from the sizes."""

from functools import partial

import pytest
import torch
from support.modules import compile_module
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_slices
from torch._higher_order_ops.scan import scan
from torch.nn.utils import rnn

from buildtool.compiler.ir.graph import Count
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
    check(nn.LSTM(4, 6, proj_size=3), *([randn(3, 2, 4, seed=seed)] for seed in range(2)), target=target)

    def cumulative(x):
        return scan(lambda total, row: (total * 0.5 + row, (total - row).sin()), torch.ones(2, 4), x, reverse=True)

    check(cumulative, *calls, target=target, dynamic=[{0: "n"}], dims={"n": (1, 9)})


@pytest.mark.skipif(torch.__version__ < "2.12", reason="eager takes a pointwise scan only on a GPU")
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


@pytest.mark.parametrize(
    ("kind", "width"),
    [(nn.LSTM, 100), (nn.GRU, 40), (nn.RNN, 5), (partial(nn.RNN, bias=False, nonlinearity="relu"), 5)],
)
def test_a_narrow_layer_is_one_kernel_on_a_gpu(tmp_path, kind, width):
    torch.manual_seed(0)
    model = Packed(lambda inputs, *_, **options: kind(inputs, width, **options), True)
    inputs = {"x": ("float32", [3, 4, 3]), "lengths": ("int64", [3], (1, 4))}
    built = compile_module(model, tmp_path, inputs, target="sm_90")
    built.assert_matches_eager(slice(1))
    assert not any(isinstance(step, Count) for step in built.program.entries[0].steps)


class Loop(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.cell = function, nn.GRUCell(4, 4)
        self.register_buffer("kept", torch.zeros(2, 4))

    def forward(self, x):
        return self.function(self, x, x.shape[1])


def appends(self, x, n):
    h = first = x[:, 0]
    outputs = [h * 2]
    for t in range(n):
        h = self.cell(x[:, t] + first, h)
        outputs.append(last := h.sin() * t)
    return torch.stack(outputs, dim=-2), h, last


def writes(self, x, n):
    y, state = torch.zeros_like(x), {"a": torch.ones(2, 4), "b": x[:, 0]}
    for t in reversed(range(0, n, 2)):
        state = {"a": state["b"] * 0.5 + x[:, t], "b": state["a"].tanh()}
        y[:, t] = state["a"]
        self.kept += y[:, t] * 0.01
    return y + self.kept[:, None]


def in_chunks(_, x, n):
    chunks, total, parts = nn.functional.pad(x, (0, 0, 0, -n % 8)).view(2, -1, 8, 4), torch.zeros(2, 1, 4), []
    for number in range(chunks.shape[1]):
        parts.append(chunks[:, number].cumsum(1) + total)
        total = parts[-1][:, -1:]
    return torch.cat(parts, 1)[:, :n]


@pytest.mark.parametrize(
    ("function", "where"), [(appends, "cpu"), (writes, "cpu"), (in_chunks, "cpu"), (writes, "sm_90")]
)
def test_a_python_loop_over_a_dynamic_size(tmp_path, function, where):
    torch.manual_seed(0)
    dims = {"n": 500 if where == "cpu" else 12}
    built = compile_module(Loop(function), tmp_path, {"x": ("float32", [2, "n", 4])}, dims, target=where)
    built.assert_matches_eager()
    (entry,) = built.program.entries
    assert len(entry.graphs) == 1 and not any(isinstance(step, Bind | Enter) for step in entry.steps)


def test_a_loop_over_uneven_chunks_is_unrolled(tmp_path):
    def uneven(_, x, n):
        return torch.cat([x[:, start : start + 32].softmax(1) for start in range(0, n, 32)], 1)

    built = compile_module(Loop(uneven), tmp_path, {"x": ("float32", [2, "n", 4])}, {"n": 50})
    built.assert_matches_eager()


def counts_in_python(_, x, n):
    for number, t in enumerate(range(n)):
        x = x + x[:, t, None] / (number + 1)
    return x


def counts_its_list(_, x, n):
    parts = [x[:, t] * 2 for t in range(n)]
    return torch.stack(parts) / len(parts)


def changes_late(_, x, n):
    h, turns = x[:, 0], 0
    for t in range(n):
        h, turns = h * (0.5 if turns < 40 else 0.25) + x[:, t], turns + 1
    return h


@pytest.mark.parametrize(
    ("function", "message"),
    [(counts_in_python, "different arguments"), (counts_its_list, "differs"), (changes_late, "at n=99.*differs")],
)
def test_a_loop_whose_turns_differ_is_refused(tmp_path, function, message):
    with pytest.raises(Error, match=message) as caught:
        compile_module(Loop(function), tmp_path, {"x": ("float32", [2, "n", 4])}, {"n": 99})
    assert "test_loops.py:" in str(caught.value)
