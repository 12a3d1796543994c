"""A branch on a size gets a graph of its own unless both ways give the same, however few sizes take it."""

import copy

import pytest
import sympy
import torch
import torch.nn.functional as F
from support.modules import compile_module, export_module
from torch import nn

from buildtool.compiler.frontend.capture import branches
from buildtool.compiler.frontend.capture.size_search import Undecided, sizes_where, symbol_of
from buildtool.compiler.options import Dim
from buildtool.errors import CompileError
from buildtool.tasks.stages.lower import read_ir

INPUTS, DIMS = {"x": ("float32", ["h", "w", 2])}, {"h": 900, "w": 900}


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.plain = step, torch.zeros(2)
        self.register_buffer("kept", torch.zeros(2))
        self.register_buffer("line", torch.zeros(9, 2))

    def forward(self, x):
        return self.step(self, x, *x.shape[:2])


def reads_state(self, x, h, w):
    y = x + self.kept if h == 1 else x * 1
    self.kept.copy_(x[0, 0])
    return y


def reads_old_state(self, x, h, w):
    y = x + self.line[-1] if w == 6 else x * 1
    self.line.copy_(torch.cat([x[0, :1], self.line[:-1]]))
    return y


def writes_state(self, x, h, w):
    self.kept += x[0, 0] * (2 if w == 17 else 1)
    return x * 2


def writes_an_attribute(self, x, h, w):
    y = x + self.plain
    if w == 1:
        self.plain = x[0, 0]
    return y


def writes_its_input(self, x, h, w):
    y = x * 2
    if h == 1:
        x.zero_()
    return y


def hidden_by_a_default(self, x, h, w):
    window = 40
    if h > 1:
        window = 10**6
    return x * 2 if w > window else x * 1


def graph_at(folder, **sizes):
    (function,) = (each for each in read_ir(folder / "graph.json").functions if each.when.holds.at(sizes))
    return function.name


@pytest.mark.parametrize(
    ("step", "h", "w"),
    [
        (lambda _, x, h, w: x * 2 if x.shape[:2] != (224, 224) else x * 3, 224, 224),
        (lambda _, x, h, w: x * 3 if h * w == 613 * 617 else x * 2, 613, 617),
        (lambda _, x, h, w: x * 3 if h == 1 and w == 77 else x * 2, 1, 77),
        (lambda _, x, h, w: x[1:] * 3 if w % 7 == 0 and w > 500 else x * 2, 5, 504),
        (lambda _, x, h, w: x * 3 if not w - 90 else x * 2, 1, 90),
        (lambda _, x, h, w: (x.clamp(-50, 50) if w == 9 else x) * 2, 4, 9),
        (lambda _, x, h, w: x * (torch.arange(w)[:, None] < 700) if h == 1 else x * 1, 1, 900),
        (hidden_by_a_default, 1, 41),
        (reads_state, 1, 5),
        (reads_old_state, 3, 6),
        (writes_state, 3, 17),
        (writes_its_input, 1, 5),
    ],
)
def test_a_rare_branch_is_taken(tmp_path, step, h, w):
    eager = Model(step)
    library = compile_module(copy.deepcopy(eager), tmp_path, INPUTS, DIMS).model
    for shape in [(h, w), (h + 1, w), (h, w - 1), (1, 1)] * 3:
        ours, theirs = (x := torch.randn(*shape, 2) * 100).clone(), x.clone()
        torch.testing.assert_close([library(ours)["output_0"], ours], [eager(theirs), theirs])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (writes_an_attribute, "at h=3, w=1.*changes plain"),
        (lambda _, x, h, w: x[0] if w > 9 else x, "another number, rank or dtype at h=3, w=10"),
        (lambda _, x, h, w: x * next(n for n in range(12) if w < 2 ** (n + 1)), "over 8 graphs"),
    ],
)
def test_what_graphs_cannot_follow_is_refused_with_its_line(tmp_path, step, message):
    with pytest.raises(CompileError, match=message) as caught:
        export_module(Model(step), tmp_path, INPUTS, DIMS)
    assert "test_branches.py:" in str(caught.value)


def test_a_branch_that_no_trial_can_show_has_its_own_graph(tmp_path):
    class Masked(nn.Module):
        def forward(self, x, mask):
            return x * mask if x.shape[0] == 9 else x.nan_to_num() if x.shape[0] == 1 else x * 1

    export_module(Masked(), tmp_path, {"x": ("float32", ["n"]), "mask": ("int64", ["n"], (1, 1))}, {"n": 12})
    assert len({graph_at(tmp_path, n=n) for n in (1, 8, 9)}) == 3


def test_branches_that_only_skip_work_build(tmp_path):
    def step(_, x, h, w):
        image = x.permute(2, 0, 1)[None]
        image = image if (h, w) == (8, 8) else F.interpolate(image, (8, 8), mode="bilinear")
        return F.scaled_dot_product_attention(x, x, x, is_causal=bool(w > 1)).mean() + image

    compiled = compile_module(Model(step), tmp_path, INPUTS, {"h": (2, 20), "w": 20})
    for shape in (8, 8), (8, 1), (20, 8):
        x = torch.randn(*shape, 2)
        torch.testing.assert_close(compiled.model(x)["output_0"], Model(step)(x))


def test_a_branch_that_makes_the_same_calls_is_not_run_at_its_corners(tmp_path, monkeypatch):
    def step(self, x, h, w):
        positions = torch.arange(w)[None]
        positions = positions.expand(h, -1) if h != 1 else positions
        self.kept += x[0, 0]
        return x[:, :w].reshape(h * w, 2) * positions.reshape(-1, 1) * torch.tensor([2.0, 3.0]) + self.kept

    def observed(eager, state, trial, *run):
        sizes.append(trial.sizes)
        return observe(eager, state, trial, *run)

    sizes, observe = [], branches.observe
    monkeypatch.setattr(branches, "observe", observed)
    export_module(Model(step), tmp_path, INPUTS, DIMS)
    assert {"h": 1, "w": 5} in sizes
    assert max(each["w"] for each in sizes) == 5


def ramp(w, start):
    """Zeros up to `start`, without a piecewise operator that depends on the input."""
    return (torch.arange(w)[:, None] // start).float()


def late_state(self, x, h, w):
    self.kept += ramp(w, 700 if h == 1 else 950).sum()
    return x * 2


def late_input(self, x, h, w):
    y = x * 2
    x += ramp(w, 700 if h == 1 else 950)
    return y


def late_order(self, x, h, w):
    if h == 1:
        y = x * 2
    x += ramp(w, 700)
    return y if h == 1 else x * 2


def late_target(self, x, h, w):
    one, other = x * 1, x * 1
    (one if h == 1 else other)[:].add_(ramp(w, 700))
    return one


def late_copy(self, x, h, w):
    y = x * 1
    (y.clone() if h == 1 else y[:]).add_(ramp(w, 700))
    return y


def late_transpose(self, x, h, w):
    y = ramp(w, 700)[-1] * torch.arange(4.0).view(2, 2)
    (y[:] if h == 1 else y).t_()
    return x + y[0]


def late_result(self, x, h, w):
    one, other = x + ramp(w, 700), x + ramp(w, 950)
    return (one, other) if h == 1 else (other, one)


def late_buffer(self, x, h, w):
    return x + ramp(w, 700) * (self.two if h == 1 else self.three)


def late_attribute(self, x, h, w):
    return x + ramp(w, 700) * (self.plain if h == 1 else self.ones)


def late_counter(self, x, h, w):
    if h == 1:
        self.count += w // 700
    return x * 2


def late_nested_graph(self, x, h, w):
    with torch.enable_grad():
        return x + ramp(w, 700 if h == 1 else 950)


@pytest.mark.parametrize(
    "step",
    [
        late_state,
        late_input,
        late_order,
        late_target,
        late_copy,
        late_transpose,
        late_result,
        late_buffer,
        late_attribute,
        late_counter,
        late_nested_graph,
        lambda _, x, h, w: x + ramp(w, 700) * torch.tensor([2.0, 3.0 if h == 1 else 4.0]),
        lambda _, x, h, w: torch.add(x, ramp(w, 700), alpha=2 if h == 1 else 3),
        lambda _, x, h, w: x + ramp(w, 700) * torch.ones(2).copysign(-0.0 if h == 1 else 0.0),
        lambda _, x, h, w: x + (w // 700 if h == 1 else w // 950),
        lambda _, x, h, w: x + (torch.arange(w).to(torch.uint8 if h == 1 else torch.int32) * 1).float()[:, None],
        lambda _, x, h, w: x + torch.ones(900)[: w + w // 700 if h == 1 else w].sum(),
        lambda _, x, h, w: x + torch.ones(950)[: w + w // 700][: w if h == 1 else None].sum(),
    ],
)
def test_a_branch_that_differs_only_at_large_sizes_is_found(tmp_path, step):
    model = Model(step)
    model.ones, model.count = torch.ones(2), 0
    model.register_buffer("two", torch.full((2,), 2.0))
    model.register_buffer("three", torch.full((2,), 3.0))
    if step is late_counter:
        with pytest.raises(CompileError, match=r"at h=1, w=[6-9]\d\d.*changes count"):
            export_module(model, tmp_path, INPUTS, DIMS)
        return
    export_module(model, tmp_path, INPUTS, DIMS)
    assert graph_at(tmp_path, h=1, w=900) != graph_at(tmp_path, h=2, w=900)


def test_the_search_covers_a_large_space():
    a, b, dims = symbol_of("a"), symbol_of("b"), [Dim("a", 1, 2**30), Dim("b", 8, 2**30, 8)]
    assert list(sizes_where(sympy.Eq(a, 123_456_789) & sympy.Eq(b, 80_000), dims)) == [{"a": 123_456_789, "b": 80_000}]
    assert next(sizes_where(a * b < 8, dims), None) is None
    assert next(sizes_where(a < 10**6, dims, descending="a")) == {"a": 999_999}
    with pytest.raises(Undecided):
        next(sizes_where(sympy.Eq(sympy.besselj(a, b), 1), [Dim("a", 1, 9), Dim("b", 1, 9)]))
