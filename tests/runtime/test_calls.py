"""Calls from Python, on both devices."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from buildtool import archive, loader
from buildtool.errors import Error
from runtime import toy


def misaligned(array):
    raw = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    raw[...] = array
    return raw


def in_records(array):
    records = np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


VIEWS = {
    "transposed": np.asfortranarray,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "every other element": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "every other row": lambda array: np.repeat(array, 2, axis=0)[::2],
    "misaligned": misaligned,
}


def test_the_signature_comes_from_the_library(model):
    forward = model.entries["forward"]
    assert repr(forward) == "forward(x: float32[batch, 4], ids: int64[batch]) -> y: float32[batch, 4]"
    assert forward.inputs[0] == loader.TensorInfo("x", "float32", ("batch", 4), (256, 4), written=False)
    assert model.entries["double_in_place"].inputs[0].written
    assert model.dims["seq"] == loader.Dim("seq", 2, 100, 2)
    assert (model.name, model.version, model.precision, model.has_state) == ("toy", "1.2.0", "fp32", True)


def test_outputs_are_right_at_every_size_and_outlive_later_calls(model):
    cases = [toy.inputs(batch) for batch in (1, 5, 256, 5, 2)]
    results = [model(**case) for case in cases]
    for case, result in zip(cases, results, strict=True):
        assert list(result) == ["y"]
        assert_array_equal(result["y"], toy.expected(**case), strict=True)


def test_inputs_may_be_ordered_or_named(model):
    x, ids = toy.inputs(3).values()
    for result in (model(x, ids), model(x, ids=ids), model(ids=ids, x=x)):
        assert_array_equal(result["y"], toy.expected(x, ids))


@pytest.mark.parametrize("view", [*VIEWS.values(), in_records], ids=[*VIEWS, "in records"])
def test_any_view_gives_the_right_answer(model, view):
    case = toy.inputs(6)
    for _ in range(2):
        assert_array_equal(model(*map(view, case.values()))["y"], toy.expected(**case))


def test_a_broadcast_input(model):
    x, ids = np.broadcast_to(np.float32([1, 2, 3, 4]), (5, 4)), np.broadcast_to(np.int64(3), (5,))
    assert_array_equal(model(x, ids)["y"], toy.expected(x, ids))


def test_torch_in_gives_torch_out(model):
    case = toy.inputs(4)
    x, ids = torch.nn.Parameter(torch.tensor(case["x"])), torch.tensor(case["ids"])
    for given in (x, x.T.contiguous().T, (-x)._neg_view(), x):
        y = model(given, ids)["y"]
        assert y.dtype == torch.float32
        assert_array_equal(y.numpy(), toy.expected(**case))


def test_another_librarys_host_tensor_gives_numpy(model):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x = torch.randn(2, 5, 3).bfloat16().transpose(1, 2)
    assert_array_equal(model.entries["negate"](Foreign(x))["negated"], -x.float().numpy(), strict=True)


def test_bfloat16_is_widened_for_numpy_only(model):
    x = torch.randn(2, 3, 5).bfloat16()
    negate = model.entries["negate"]
    assert torch.equal(negate(x)["negated"], -x)
    bits = x.view(torch.uint16).numpy()
    assert_array_equal(negate(loader.bfloat16(bits))["negated"], -x.float().numpy(), strict=True)
    with pytest.raises(Error, match="has dtype uint16, but must have dtype bfloat16"):
        negate(bits)


def test_empty_tensors(model):
    assert model.entries["negate"](torch.empty(2, 3, 0, dtype=torch.bfloat16))["negated"].shape == (2, 3, 0)


X, IDS = toy.inputs(3).values()


@pytest.mark.parametrize(
    ("ordered", "named", "message"),
    [
        ((X.astype(np.float64), IDS), {}, "input 'x' has dtype float64, but must have dtype float32"),
        ((X.astype(">f4"), IDS), {}, "input 'x' has dtype >f4"),
        ((X.astype(object), IDS), {}, "input 'x' has dtype object"),
        ((X[0], IDS), {}, "input 'x' has rank 1, but must have rank 2: [batch, 4]"),
        ((X[:, :3], IDS), {}, "input 'x' has size 3 on axis 1, but must have size 4"),
        ((X[:0], IDS[:0]), {}, "input 'x' has size 0 on axis 0 (batch), but batch must be from 1 to 256"),
        (toy.inputs(257).values(), {}, "batch must be from 1 to 256"),
        ((X, IDS[:2]), {}, "input 'ids' has size 2 on axis 0 (batch), but batch is 3 in input 'x'"),
        ((X, IDS + 8), {}, "input 'ids' has an index out of range"),
        ((X, [0, 1, 2]), {}, "input 'ids' is a list"),
        ((X, np.int64(1)), {}, "input 'ids' has rank 0"),
        ((torch.tensor(X).to_sparse(), IDS), {}, "input 'x' is a sparse"),
        ((torch.empty(3, 4, device="meta"), IDS), {}, "input 'x' is on the device meta"),
        ((X,), {}, "input 'ids' is missing; forward takes x, ids"),
        ((X,), {"id": IDS}, "there is no input 'id'"),
        ((X,), {"x": X}, "input 'x' was given twice"),
        ((X, IDS, X), {}, "3 inputs are too many"),
    ],
)
def test_a_mistake_is_named_and_the_next_call_works(model, ordered, named, message):
    with pytest.raises(Error, match=re.escape(message)):
        model(*ordered, **named)
    assert_array_equal(model(X, IDS)["y"], toy.expected(X, IDS))


@pytest.mark.parametrize(
    ("width", "message"), [(6, "which is not 2*seq+1 for any seq"), (7, "but seq must be a multiple of 2")]
)
def test_derived_sizes_are_checked(model, width, message):
    with pytest.raises(Error, match=re.escape(message)):
        model.entries["double_in_place"](np.zeros((1, width), np.float32))


@pytest.mark.parametrize("view", [np.copy, *VIEWS.values()], ids=["dense", *VIEWS])
def test_a_changed_input_is_written_back(model, view):
    before = np.arange(15, dtype=np.float32).reshape(3, 5)
    x = view(before)
    total = model.entries["double_in_place"](x)["sum"]
    assert_array_equal(x, 2 * before)
    assert_array_equal(total, np.float32(210), strict=True)


def test_a_changed_input_must_be_writable(model):
    x = np.ones((2, 5), np.float32)
    double = model.entries["double_in_place"]
    double(x)
    x.flags.writeable = False
    with pytest.raises(Error, match="is read-only"):
        double(x)
    with pytest.raises(Error, match="cannot be a broadcast view"):
        double(torch.ones(5).expand(2, 5))


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
def test_sizes_that_depend_on_data(model, wrap):
    positives = model.entries["positives"]
    for kept in (3, 0, 10, 6):
        x = np.arange(kept, kept - 10, -1, dtype=np.float32)
        assert_array_equal(np.asarray(positives(wrap(x))["kept"]), x[x > 0], strict=True)
        with pytest.raises(Error, match="kept != 7"):
            positives(wrap(np.arange(7, -3, -1, dtype=np.float32)))


def test_each_context_has_its_own_state(model):
    ones = np.ones(4, np.float32)
    first, second = model.context(), model.context(seed=7, threads=1)
    for step in (1, 2):
        assert_array_equal(first.entries["accumulate"](ones)["total"], toy.INITIAL + step)
    assert_array_equal(second.entries["accumulate"](ones)["total"], toy.INITIAL + 1)
    first.reset()
    assert_array_equal(first.entries["accumulate"](ones)["total"], toy.INITIAL + 1)
    assert_array_equal(second.entries["accumulate"](ones)["total"], toy.INITIAL + 2)


def test_direct_calls_take_turns_on_one_state(model):
    accumulate, ones = model.entries["accumulate"], np.ones(4, np.float32)
    with ThreadPoolExecutor(4) as threads:
        totals = sorted(threads.map(lambda _: accumulate(ones)["total"][0], range(200)))
    assert totals == list(range(11, 211))


def test_a_context_outlives_its_model(package):
    context = package.open().context()
    assert_array_equal(context(X, IDS)["y"], toy.expected(X, IDS))


def test_weights_can_be_updated_and_a_misfit_is_refused(model, tmp_path):
    context = model.context()
    context(X, IDS)
    model.update_weights(toy.write_weights(tmp_path / "five", scale=5))
    other = toy.write_weights(tmp_path / "other", scale=9, layout=archive.plan_layout(toy.SPECS, salt="other"))
    with pytest.raises(Error, match="does not match this library"):
        model.update_weights(other)
    for caller in (model, context):
        assert_array_equal(caller(X, IDS)["y"], toy.expected(X, IDS, scale=5))


def test_a_profile_names_each_launch(model):
    for _ in range(2):
        profile = model.entries["forward"].profile(**toy.inputs(200))
        assert [name for name, _ in profile] == ["look_up", "scale", "add"]
        assert all(seconds > 0 for _, seconds in profile)
    assert_array_equal(model(X, IDS)["y"], toy.expected(X, IDS))
