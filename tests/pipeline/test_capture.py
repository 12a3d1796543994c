"""The front end before translation: sizes, guards, the calling convention and the reference cases."""

import collections
import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from support.modules import compile_module, export_module
from torch import nn

from buildtool.compiler.frontend.capture.calling import name_outputs
from buildtool.compiler.frontend.eager.error import EagerRuns
from buildtool.compiler.frontend.loading import weights
from buildtool.compiler.precision import Precision
from buildtool.errors import CompileError
from buildtool.reference import Generated, read_cases, read_references, relative_error

SEQUENCE = {"x": ("float32", ["batch", "seq", 4])}
DIMS = {"batch": 8, "seq": 64}


class Lambda(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x) if self.inner is None else self.function(self.inner(x))


@pytest.mark.parametrize(
    "takes",
    [
        lambda batch, seq: seq > 20,
        lambda batch, seq: seq % 2,
        lambda batch, seq: seq > batch,
        lambda batch, seq: seq > 1,
        lambda batch, seq: batch * seq > 1,
    ],
)
def test_a_branch_on_a_size_is_followed(tmp_path, takes):
    eager = Lambda(lambda x: x * 2 if takes(*x.shape[:2]) else x + 1)
    library = compile_module(eager, tmp_path, SEQUENCE, DIMS).model
    for shape in itertools.product((1, 2, 8), (1, 2, 3, 8, 9, 20, 21, 64)):
        x = torch.randn(*shape, 4)
        torch.testing.assert_close(library(x)["output_0"], eager(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: sum(x[:, i] for i in range(x.shape[1])), r"(?s)over 8 graphs.*test_capture.py:\d+"),
        (lambda x: x.squeeze() + 1, "Look for a squeeze"),
    ],
)
def test_a_branch_that_graphs_cannot_follow_is_refused(tmp_path, function, message):
    with pytest.raises(CompileError, match=message) as caught:
        export_module(Lambda(function), tmp_path, SEQUENCE, DIMS)
    assert "`min`, `max` or `multiple_of`" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "seq", "sizes"),
    [
        (lambda x: x * 2 if x.shape[1] > 1 else x + 1, (2, 64), {2, 64}),
        (lambda x: x * 2 if x.shape[1] % 2 else x + 1, (2, 64, 2), {2, 64}),
        (lambda x: x * 2 if x.shape[1] > 20 else x + 1, (1, 20), {1, 20}),
        (lambda x: x.mean(1, keepdim=True) if x.shape[1] > 1 else x, (1, 64), {1, 64}),  # the branches agree
        (lambda x: x * 2, (1, 2), {1, 2}),
        (lambda x: x * 2, (6, 6), {6}),
    ],
)
def test_the_advice_works(tmp_path, function, seq, sizes):
    export_module(Lambda(function), tmp_path, SEQUENCE, {"batch": 8, "seq": seq})
    assert {case.sizes["seq"] for case in read_cases(tmp_path / "reference.safetensors")} >= sizes


def test_a_branch_on_a_value_names_its_line(tmp_path):
    def branch(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(CompileError, match=r"torch\.where") as caught:
        export_module(Lambda(branch), tmp_path, SEQUENCE, DIMS)
    assert f"test_capture.py:{branch.__code__.co_firstlineno + 1}" in str(caught.value)


def test_inputs_that_the_model_cannot_take(tmp_path):
    with pytest.raises(CompileError, match=r"inputs.inptu: forward\(\) has no such argument; did you mean 'input'"):
        export_module(nn.Linear(4, 4), tmp_path, {"inptu": ("float32", [4])})
    with pytest.raises(CompileError, match=r"fails in eager.*'range'.*IndexError"):
        export_module(nn.Embedding(4, 4), tmp_path, {"input": ("int64", [64], (0, 9))})


Pair = collections.namedtuple("Pair", "left right")
A, B, C = torch.zeros(1), torch.zeros(2), torch.zeros(3)


@dataclasses.dataclass
class Record:
    first: object
    second: object


@pytest.mark.parametrize(
    ("result", "wanted", "sizes"),
    [
        (A, None, {"output_0": 1}),
        (A, ["y"], {"y": 1}),
        ((A, None, B), None, {"output_0": 1, "output_1": 2}),
        ((A, [B, C]), None, {"output_0": 1, "output_1.0": 2, "output_1.1": 3}),
        ((A, [B, C]), ["a", "rest"], {"a": 1, "rest.0": 2, "rest.1": 3}),
        ((A, [B, C]), ["a", "b", "c"], {"a": 1, "b": 2, "c": 3}),
        ({"a": A, "none": None, "deep": {"b": B}}, None, {"a": 1, "deep.b": 2}),
        ({"a": A, "deep": (B, C), "cache": object()}, ["deep.1", "a"], {"deep.1": 3, "a": 1}),
        (Pair(A, B), ["right"], {"right": 2}),
        (Pair(A, B), ["p", "q"], {"p": 1, "q": 2}),
        (Record(A, B), None, {"first": 1, "second": 2}),
    ],
)
def test_outputs_are_named(result, wanted, sizes):
    assert [(name, len(value)) for name, value in name_outputs(result, wanted).items()] == list(sizes.items())


@pytest.mark.parametrize(
    ("result", "wanted", "message"),
    [
        ({"logits": A}, ["logit"], "did you mean 'logits'"),
        ((A, B), ["y"], r"1 name\(s\) for the 2 tensor\(s\)"),
        ({"a": A, "n": "three"}, None, "output 'n' is a str"),
        (None, None, "returns no tensor"),
    ],
)
def test_outputs_that_cannot_be_named(result, wanted, message):
    with pytest.raises(CompileError, match=message):
        name_outputs(result, wanted)


def test_reference_cases_reach_the_limits_and_stay_small(tmp_path):
    export_module(Lambda(torch.tanh), tmp_path, {"x": ("float32", ["batch", "seq", 2048])}, {"batch": 64, "seq": 512})
    cases = read_cases(tmp_path / "reference.safetensors")
    assert [tuple(case.sizes.values()) for case in cases] == [(1, 1), (3, 37), (64, 2), (2, 512)]
    assert (tmp_path / "reference.safetensors").stat().st_size < 1 << 20
    np.testing.assert_allclose(
        cases[0].outputs["output_0"].sample, np.tanh(cases[0].tensors()["x"].array).ravel(), rtol=1e-5
    )


def test_a_small_output_gets_more_cases(tmp_path):
    export_module(nn.Linear(4, 8), tmp_path, {"input": ("float32", [1, 4])})
    assert len(read_cases(tmp_path / "reference.safetensors")) == 12


def test_generated_inputs_never_change():
    # Packages store only the seed, so these values are part of the package format.
    assert Generated("int64", (4,), (0, 99), 1).tensor().array.tolist() == [37, 12, 72, 9]
    assert Generated("float32", (), None, 0).tensor().array == np.float32(1.7640524)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 5], [3, 4], 0.2),
        ([3, 5, math.nan, -math.inf], [3, 4, math.nan, -math.inf], 0.2),
        ([math.nan], [1], math.inf),
        ([1], [math.nan], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([0.5], [0], 0.5),
        ([2e300], [1e300], 1),
        ([], [], 0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


def own_errors(model, request, folder, precision):
    runs = EagerRuns(model, request, read_references(folder / "reference.safetensors"), print)
    return runs.own_errors(Precision(precision)).errors


@pytest.mark.parametrize(
    ("precision", "bits"), [("fp32", 24), ("tf32", 11), ("fp16", 11), ("bf16", 8), ("amp", 8), ("int8", 7)]
)
def test_eagers_own_error_follows_the_precision(tmp_path, precision, bits):
    torch.manual_seed(0)
    model = nn.Linear(64, 64)
    request = export_module(model, tmp_path, {"input": ("float32", ["batch", 64])}, {"batch": 8})
    errors = own_errors(model, request, tmp_path, precision)
    assert 2.0**-bits / 8 < errors["forward"]["output_0"] < 2.0**-bits * 8


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_is_in_16_bits_itself_has_an_error_of_its_own(tmp_path, precision):
    model = nn.Linear(64, 64).bfloat16()
    request = export_module(model, tmp_path, {"input": ("bfloat16", ["batch", 64])}, {"batch": 8})
    errors = own_errors(model, request, tmp_path, precision)
    assert 2.0**-11 < errors["forward"]["output_0"] < 2.0**-7


def test_random_weights_make_every_layer_count():
    def fresh():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4))
        nn.init.zeros_(model[1].weight)
        weights.perturb(model)
        return model.state_dict()

    first, second = fresh(), fresh()
    for name, value in first.items():
        assert torch.equal(value, second[name])
        assert not value.is_floating_point() or len(value.unique()) == value.numel(), name
