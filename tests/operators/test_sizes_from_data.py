"""Sizes and branches that depend on data, and the model's own asserts."""

import copy
import runpy

import pytest
import torch
from compiler.harness import assert_matches, capture, compiled, eager, perturbed
from support.modules import compile_module

from buildtool.compiler.options import OPTIONAL_PASSES
from buildtool.errors import Error
from operators.checking import Function, built, check, randint, randn

ROWS = {"dynamic": [{0: "n"}], "dims": {"n": (1, 100)}}


def selections(x):
    positive = x > 0
    kept = x[positive[:, 0]]
    changed = x.clone()
    changed[positive] = x[positive] * 2
    dropped = torch.arange(x.shape[0] - kept.shape[0])
    return x.nonzero(), x.masked_select(positive), kept.softmax(-1), kept.sum(0), kept @ x.t(), changed, dropped


def test_masks_select_some_all_or_nothing(target):
    calls = [[randn(7, 3)], [-randn(4, 3).abs()], [torch.zeros(1, 3)], [randn(100, 3)], [randn(40, 3).abs()]]
    check(selections, *calls, target=target, **ROWS)


def test_a_layer_runs_on_the_chosen_rows_and_is_tuned_without_them(target):
    class Expert(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 16)

        def forward(self, x):
            (rows,) = torch.where(x[:, 0] > 0)
            return x.index_add(0, rows, self.layer(x[rows]).relu())

    calls = [[randn(9, 16)], [-randn(3, 16).abs()], [randn(77, 16)]]
    check(perturbed(Expert()), *calls, target=target, measure=target == "cpu", points=[{"n": 8}], **ROWS)


def test_a_gpu_replays_the_launches_before_the_first_read():
    """Later calls patch the graph, and the state shows that nothing runs twice."""

    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 16)
            self.register_buffer("total", torch.zeros(16))

        def forward(self, x):
            y = self.layer(x) + self.total.add_(x.sum(0))
            return y[y[:, 0] > 0].softmax(-1), y[y[:, 1] > 0].sum(0)

    model, calls = perturbed(Counting()), [randn(9, 16) for _ in range(3)]
    with compiled(capture(copy.deepcopy(model), calls[:1]), "sm_90") as running:
        for x in calls:
            assert_matches(running(x), [each.detach() for each in model(x)])
        if not torch.cuda.is_available():
            assert (running.driver.calls("cuGraphCreate"), running.driver.calls("cuGraphLaunch")) == (1, 3)


def test_unique():
    def distinct(x):
        return x.unique(return_inverse=True, return_counts=True), x.unique_consecutive(return_counts=True)

    check(distinct, [randint(-3, 3, 9)], [randint(0, 40, 100)], [randint(0, 1, 1)], **ROWS)


def repeated(x, times):
    result = x.repeat_interleave(times, 0)
    torch._check(result.shape[0] <= 50)
    return result


def test_repeat_interleave(target):
    x = randn(4, 2)
    with built(repeated, [x, torch.tensor([1, 0, 3, 2])], target) as library:
        for times in map(torch.tensor, ([0, 0, 0, 0], [0, 47, 0, 3], [1, 1, 1, 0])):
            assert_matches(library(x, times), [x.repeat_interleave(times, 0)])
        for times, complaint in (([1, -1, 3, 0], "negative"), ([20, 20, 20, 0], "range of 0 to 50")):
            with pytest.raises(Error, match=complaint):
                library(x, torch.tensor(times))


def window(x, start, length):
    first, count = start.item(), length.item()
    torch._check(first >= 0)
    torch._check(count >= 0)
    torch._check(count <= 8)
    torch._check(first + count <= x.shape[0])
    return x.narrow(0, first, count) * x[0, 0].item(), torch.ones(count) * first, x[:first], x[-count:]


def test_items_are_sizes_and_their_asserts_are_checks(target):
    x = randn(10, 3)
    dynamic = {"dynamic": [{0: "n"}, {}, {}], "dims": {"n": (1, 20)}}
    with built(window, [x, torch.tensor(2), torch.tensor(3)], target, **dynamic) as library:
        for start, length in ((-1, 2), (0, 9), (8, 3), (2**62, 1), (0, -(2**63))):
            with pytest.raises(Error, match=r"range|Runtime assertion"):
                library(x, torch.tensor(start), torch.tensor(length))
        for start, length in ((0, 8), (10, 0), (7, 3), (0, 0)):
            inputs = x, torch.tensor(start), torch.tensor(length)
            assert_matches(library(*inputs), eager(Function(window), *inputs))


def test_a_check_of_a_tensor_runs_in_the_library():
    def checked(x, sides):
        torch._check_tensor_all(sides.prod() == x.shape[0])
        return x * 2

    with built(checked, [x := randn(6, 2), torch.tensor([2, 3])]) as library:
        assert_matches(library(x, torch.tensor([6, 1])), [x * 2])
        with pytest.raises(Error, match=r"range|Runtime assertion"):
            library(x, torch.tensor([2, 2]))


VALIDATES = """
def validates(x):
    assert (x > -50).all() and x.abs().max().item() < 90, f"{x} is out of range"
    if x.isnan().any() or not x.sum() != 7:
        raise ValueError("refused")
    return x * 2
"""


def test_pythons_checks_of_data_run_in_the_library(tmp_path):
    (file := tmp_path / "data.py").write_text(VALIDATES)  # pytest would rewrite the assert
    validates = runpy.run_path(str(file))["validates"]

    class Validating(torch.nn.Module):
        def forward(self, x):
            return validates(x)

    library = compile_module(Validating(), tmp_path, {"x": ("float32", ["n"])}, {"n": 9}).model
    torch.testing.assert_close(library(x := randn(5))["output_0"], x * 2)
    for values, message in ([-60.0], r"data.py:\d+: assert \(x > -50"), ([95.0], "90"), ([3.0, 4.0], "if x.isnan"):
        with pytest.raises(Error, match=message):
            library(torch.tensor(values))


def test_a_check_that_the_model_catches_is_a_branch(tmp_path):
    class Catching(torch.nn.Module):
        def forward(self, x):
            try:
                if x.sum() > 1000:
                    raise ValueError
            except ValueError:
                return -x
            return x

    with pytest.raises(Error, match="cannot follow Python's branches"):
        compile_module(Catching(), tmp_path, {"x": ("float32", [3])})


def test_a_size_without_a_bound_gets_a_default_one():
    def unbounded(x, times):
        count = times.max().item()
        return x[:count], x.repeat_interleave(times), torch.arange(count)[:, None] * x, x.sum() * count

    x = randn(3)
    with built(unbounded, [x, torch.tensor([1, 2, 3])]) as library:
        for times in map(torch.tensor, ([0, 0, 0], [2, 0, 1], [4096, 90, 6])):
            assert_matches(library(x, times), eager(Function(unbounded), x, times))
        for times in map(torch.tensor, ([4097, 0, 0], [3000, 3000, 0])):
            with pytest.raises(Error, match=r"exceeds the default limit .* torch._check"):
                library(x, times)


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x, at):
        def looks_up(x):
            return self.layer(x)[:, at].sum(1, keepdim=True) + x, x.sum(0)

        def branches_again(x):
            return torch.cond(x.shape[0] > 3, torch.cos, torch.sin, (x,)), x.amax(0)

        first, second = torch.cond(x.sum() > 0, looks_up, branches_again, (x,))
        return self.layer(x) + first, second


@pytest.mark.parametrize(("target", "disabled"), [("cpu", ()), ("cpu", OPTIONAL_PASSES), ("sm_90", ())])
def test_cond_runs_one_branch(target, disabled):
    good, bad = torch.tensor([1, 7]), torch.tensor([1, 8])
    calls = [[randn(5, 8) + 3, good], [randn(5, 8) - 3, bad], [randn(2, 8) - 3, good], [randn(1, 8) + 3, good]]
    dynamic = {"dynamic": [{0: "n"}, {}], "dims": {"n": (1, 9)}}
    check(perturbed(Branches()).requires_grad_(False), *calls, target=target, disabled=disabled, **dynamic)


def iterated(x, weight, rounds):
    shift = weight.sum(0).softmax(0)

    def body(step, a, b):
        def halve(value):
            return (value / 2,)

        (inner,) = torch.while_loop(lambda value: value.abs().max() > 1, halve, (a @ weight + shift,))
        return step + 1, b.clone(), inner.flip(1) + weight.index_select(0, step[None])

    _, a, b = torch.while_loop(lambda step, a, b: step < rounds, body, (torch.tensor(0), x, x + 1))
    return a + shift, b @ weight


def test_while_loop_runs_any_number_of_times_and_stops_at_a_failed_check(target):
    x, weight = randn(3, 8), randn(8, 8)
    with built(iterated, [x, weight, torch.tensor(2)], target) as library:
        with pytest.raises(Error, match="out of range"):
            library(x, weight, torch.tensor(2**60))
        for rounds in map(torch.tensor, (0, 1, 5)):
            assert_matches(library(x, weight, rounds), eager(Function(iterated), x, weight, rounds))
