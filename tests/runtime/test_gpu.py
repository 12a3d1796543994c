"""How a GPU package uses the driver, seen through the stand-in."""

import contextlib
import ctypes
import gc
import subprocess
import sys
from ctypes import byref, c_void_p

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from buildtool import host
from buildtool.errors import Error
from buildtool.loader import abi, calls, tensors
from buildtool.targets import TARGETS
from runtime import stand_in_driver, toy
from runtime.stand_in_driver import on_gpu, to_host


def forward(model, case):
    return to_host(model(**{name: on_gpu(array) for name, array in case.items()})["y"])


@pytest.fixture
def model(driver, gpu_package):
    return gpu_package.open()


class RawContext:
    """A context driven through the C API, for what Python's interface leaves out."""

    def __init__(self, model, driver):
        self.api = driver.api
        self.handle = calls.ContextHandle(model._handle, abi.ContextOptions())
        self.kept = []
        primary = c_void_p()
        assert not self.api.cuDevicePrimaryCtxRetain(byref(primary), 0)
        assert not self.api.cuCtxPushCurrent_v2(primary)

    def close(self):
        assert not self.api.cuCtxPopCurrent_v2(byref(c_void_p()))
        assert not self.api.cuDevicePrimaryCtxRelease_v2(0)

    def stream(self):
        stream = c_void_p()
        assert not self.api.cuStreamCreate(byref(stream), 1)
        return stream

    def run(self, stream, case, device=abi.CUDA):
        y = np.zeros_like(case["x"])
        structs = [
            abi.CTensor(a.ctypes.data, (device, 0), a.ndim, (*abi.DTYPES[a.dtype.name], 1), a.ctypes.shape)
            for a in (*case.values(), y)
        ]
        self.kept.append((case, y))
        inputs, outputs = (abi.CTensor * 2)(*structs[:2]), (abi.CTensor * 1)(structs[2])
        self.call("run", byref(abi.CCall(inputs=inputs, outputs=outputs, input_count=2, output_count=1, stream=stream)))
        return y

    def call(self, name, *arguments):
        self.handle.model.library.call(name, self.handle.pointer, *arguments)


@pytest.fixture
def raw(model, driver):
    context = RawContext(model, driver)
    yield context
    context.close()


def test_a_graph_is_recorded_once_for_each_size(model, driver):
    for batch in (4, 2, 4, 2, 4):
        assert_array_equal(model(**toy.inputs(batch))["y"], toy.expected(**toy.inputs(batch)))
    assert (driver.calls("cuGraphInstantiateWithFlags"), driver.calls("cuGraphLaunch")) == (2, 5)
    assert driver.calls("cuLaunchKernelEx") == driver.calls("cuGraphExecKernelNodeSetParams") == 0


def test_new_pointers_patch_only_the_nodes_that_hold_them(raw, driver):
    case = toy.inputs(4)
    raw.run(None, case)
    for changed, patches in (({}, 1), ({"ids": np.arange(4)[::-1].copy()}, 2)):
        driver.forget_calls()
        y = raw.run(None, {**case, **changed})
        raw.call("wait")
        assert_array_equal(y, toy.expected(**{**case, **changed}))
        assert driver.calls("cuGraphExecKernelNodeSetParams") == patches
        assert driver.calls("cuGraphCreate") == driver.calls("cuMemAlloc") == 0
        assert driver.state.early_launches == 2


def test_the_cache_of_graphs_is_bounded_and_admits_sizes_that_come_back(model, driver):
    for batch in range(256, 156, -1):
        assert_array_equal(model(**toy.inputs(batch))["y"], toy.expected(**toy.inputs(batch)))
    assert driver.calls("cuGraphCreate") == 64
    for batch in (256, 157, 157, 256):
        model(**toy.inputs(batch))
    assert (driver.calls("cuGraphCreate"), driver.calls("cuGraphDestroy")) == (65, 1)


def test_graphs_are_dropped_when_the_workspace_moves(model, driver):
    for batch in (1, 200, 1):
        assert_array_equal(forward(model, toy.inputs(batch)), toy.expected(**toy.inputs(batch)))
    assert driver.calls("cuGraphCreate") == 3


def test_a_short_run_that_depends_on_data_is_launched_directly(model, driver):
    kept = model.entries["positives"](on_gpu(np.float32([1, -2, 3, -4])))["kept"]
    assert_array_equal(to_host(kept), [1, 3])
    assert driver.calls("cuGraphCreate") == 0


def test_strided_inputs_are_gathered_on_the_gpu(model, driver):
    bits = np.random.default_rng(0).integers(0, 2**16, (64, 3, 20), dtype=np.uint16).T[::2, :, ::-1]
    negated = model.entries["negate"](on_gpu(bits, bfloat16=True))["negated"]
    assert_array_equal(to_host(negated), bits ^ 0x8000)
    assert (negated.dtype, driver.launched) == ("bfloat16", ["gather", "negate"])


@pytest.mark.parametrize("view", [lambda a: a[:, 1:6], lambda a: a[:5, :3].T, lambda a: a.ravel()[1:16].reshape(3, 5)])
def test_a_changed_view_on_the_gpu_is_written_back_and_nothing_else(model, view):
    whole = np.arange(64, dtype=np.float32).reshape(8, 8)
    expected = whole.copy()
    view(expected)[...] *= 2
    model.entries["double_in_place"](on_gpu(view(whole)))
    assert_array_equal(whole, expected)


def test_a_gpu_output_can_be_the_next_input_and_is_freed_with_its_last_user(model, driver):
    case = toy.inputs(3)
    forward(model, case)
    before = driver.state.memory_used
    first = model(on_gpu(case["x"]), on_gpu(case["ids"]))["y"]
    assert_array_equal(to_host(model(first, case["ids"])["y"]), toy.expected(toy.expected(**case), case["ids"]))
    capsule = first.__dlpack__()
    del first
    held = driver.state.memory_used
    del capsule
    assert driver.state.memory_used == held - case["x"].nbytes >= before


def test_runs_are_queued_on_the_callers_stream_and_ordered_across_streams(raw, driver):
    first, second = raw.stream(), raw.stream()
    y = raw.run(first, toy.inputs(4))
    assert (driver.state.last_stream, driver.launched) == (first.value, [])
    raw.run(first, toy.inputs(4))
    assert driver.calls("cuStreamWaitEvent") == 0
    raw.run(second, toy.inputs(4))
    assert driver.calls("cuStreamWaitEvent") == 1
    raw.call("wait")
    assert_array_equal(y, toy.expected(**toy.inputs(4)))


def test_a_callers_graph_survives_a_larger_run_and_a_weight_update(raw, model, driver, tmp_path):
    stream, graph, executable = raw.stream(), c_void_p(), c_void_p()
    assert not driver.api.cuStreamBeginCapture_v2(stream, 0)
    y = raw.run(stream, toy.inputs(2))
    with pytest.raises(Error, match="cannot be captured in a graph, because a tensor is in host memory"):
        raw.run(stream, toy.inputs(2), device=abi.CPU)
    assert not driver.api.cuStreamEndCapture(stream, byref(graph))
    assert (driver.calls("cuLaunchKernelEx"), driver.state.early_launches, driver.launched) == (3, 2, [])

    model.update_weights(toy.write_weights(tmp_path / "five", scale=5))
    larger = raw.run(stream, toy.inputs(200))
    assert not driver.api.cuGraphInstantiateWithFlags(byref(executable), graph, ctypes.c_uint64(0))
    assert not driver.api.cuGraphLaunch(executable, stream)
    raw.call("wait")
    assert_array_equal(y, toy.expected(**toy.inputs(2)))
    assert_array_equal(larger, toy.expected(**toy.inputs(200), scale=5))
    assert driver.calls("cuMemFree") == 0


def test_torch_tensors_on_the_gpu_run_on_torchs_stream(raw, model, driver, monkeypatch):
    """Without a GPU torch has no CUDA tensors, so host ones stand in for them."""
    import torch

    real_layout, real_maker, stream = tensors._torch_layout, tensors.torch_maker, raw.stream()

    def layout(name, tensor):
        real = real_layout(name, tensor)
        return tensors.Layout(real.dtype, (abi.CUDA, 0), real.shape, real.strides)

    monkeypatch.setitem(
        tensors.KINDS, torch.Tensor, tensors.Kind(tensors._torch_key, torch.Tensor.data_ptr, layout, bool)
    )
    monkeypatch.setattr(tensors, "torch_maker", lambda dtype, shape, device: real_maker(dtype, shape, tensors.HOST))
    current = iter([stream.value, 0])
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: next(current), raising=False)
    case = toy.inputs(4)
    for expected_stream in (stream.value, abi.LEGACY_STREAM):
        driver.forget_calls()
        assert_array_equal(model(*map(torch.tensor, case.values()))["y"].numpy(), toy.expected(**case))
        assert driver.state.last_stream == expected_stream
        assert driver.calls("cuMemcpyHtoDAsync") == driver.calls("cuMemcpyDtoHAsync") == 0


def test_a_profile_leaves_out_the_cost_of_the_events(model, driver):
    # In the stand-in each block takes a microsecond, and so does each event.
    assert [seconds for _, seconds in model.entries["forward"].profile(**toy.inputs(7))] == pytest.approx([7e-6] * 3)
    assert driver.state.early_launches == 0


def test_the_callers_cuda_context_is_restored(driver, gpu_package):
    theirs, current = c_void_p(0x1234), c_void_p()
    driver.api.cuCtxPushCurrent_v2(theirs)
    gpu_package.open()(**toy.inputs(2))
    driver.api.cuCtxPopCurrent_v2(byref(current))
    assert current.value == theirs.value


def test_an_update_and_the_end_of_a_model_free_the_gpus_memory(driver, gpu_package):
    gc.collect()
    before = driver.state.live_objects
    model = gpu_package.open()
    model(**toy.inputs(2))
    used = driver.state.memory_used
    model.update_weights(gpu_package.weights)
    assert driver.state.memory_used == used
    del model
    assert driver.state.live_objects == before


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("devices", 0, "no CUDA-capable device is detected"),
        ("version", 11080, "too old: it supports CUDA 11.8, and 12.0 is needed"),
        ("capability", 80, "is sm_80"),
        ("capability", 100, "is sm_100"),
    ],
)
def test_an_unsuitable_gpu_is_refused_with_the_cause(driver, gpu_package, setting, value, message):
    assert host.why_not_runnable(TARGETS["sm_90"]) is None
    setattr(driver.state, setting, value)
    assert message in host.why_not_runnable(TARGETS["sm_90"])
    with pytest.raises(Error, match=message):
        gpu_package.open()


def test_a_missing_driver_is_named(driver, gpu_package):
    script = "import sys, buildtool.loader; buildtool.loader.load(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, gpu_package.folder], capture_output=True, text=True)
    assert "built for sm_90, but there is no NVIDIA driver" in result.stderr


def test_running_out_of_gpu_memory_is_an_error_that_passes(model, driver, gpu_package):
    driver.state.memory_limit = driver.state.memory_used
    with pytest.raises(Error, match="the GPU is out of memory for the weights"):
        gpu_package.open()
    driver.state.memory_limit = 1
    with pytest.raises(Error, match="the GPU is out of memory for the workspace"):
        model(**toy.inputs(2))
    driver.state.memory_limit = 2**40
    assert_array_equal(model(**toy.inputs(2))["y"], toy.expected(**toy.inputs(2)))


def test_the_device_can_be_chosen(driver, gpu_package, cpu_package):
    with pytest.raises(Error, match="there is no GPU number 1"):
        gpu_package.open(device="cuda:1")
    driver.state.devices = 2
    model, (x, ids) = gpu_package.open(device=1), toy.inputs(2).values()
    assert model(on_gpu(x, 1), ids)["y"].__dlpack_device__() == (abi.CUDA, 1)
    with pytest.raises(Error, match="input 'x' is on GPU 0, but the model is on GPU 1"):
        model(on_gpu(x), ids)
    with pytest.raises(Error, match="input 'x' is on a GPU, but this package was built for x86-64-v2"):
        cpu_package.open()(on_gpu(x), ids)


def test_a_package_for_sm_80_starts_no_kernel_early_and_checks_shared_memory(driver, toy_builder, tmp_path):
    package = toy_builder.package(tmp_path, gpu=80)
    driver.state.capability = 80
    assert_array_equal(package.open()(**toy.inputs(2))["y"], toy.expected(**toy.inputs(2)))
    assert driver.state.early_launches == 0
    driver.state.capability = 89
    assert host.why_not_runnable(TARGETS["sm_80"]) is None
    with pytest.raises(Error, match="kernel scale needs 102400 bytes of shared memory, but this GPU has 101376"):
        package.open()


def test_sm_87_runs_other_code_only_from_cuda_13_2_on_and_nothing_else_runs_its_own(driver, toy_builder, tmp_path):
    packages = {number: toy_builder.package(tmp_path / str(number), gpu=number) for number in (80, 87)}
    for built_for, capability, version, runs in (
        (80, 87, 12060, False),
        (80, 87, 13020, True),
        (87, 87, 12060, True),
        (87, 89, 13020, False),
    ):
        driver.state.capability, driver.state.version = capability, version
        assert host.resolve_target("cuda").name == f"sm_{capability}"
        assert (host.why_not_runnable(TARGETS[f"sm_{built_for}"]) is None) == runs
        with contextlib.nullcontext() if runs else pytest.raises(Error, match=f"GPU 0 is sm_{capability}"):
            packages[built_for].open()


def test_a_library_refuses_a_driver_older_than_its_assembler(driver, toy_builder, tmp_path):
    package = toy_builder.package(tmp_path, "-DTOY_OLDEST_DRIVER=13000", gpu=True)
    driver.state.version = 12090
    with pytest.raises(Error, match=r"it supports CUDA 12\.9, and 13\.0 is needed"):
        package.open()
    driver.state.version = 13000
    package.open()


def test_a_tensor_map_describes_one_swizzled_strip(gpu_package):
    maps = []

    def on_launch(name, blocks, pointers):
        if name == "scale":
            found = stand_in_driver.TensorMap.from_address(pointers[4])
            maps.append([getattr(found, field) for field, _ in found._fields_[1:]])

    sizes = {"scale": [8, 8, 8, 8, 128]}
    with stand_in_driver.plugged_in(on_launch, lambda name: sizes.get(name, [8] * 4)):
        gpu_package.open()(**toy.inputs(5))
    assert maps == [[4, 5, 4, 4, 8, 32, 128]]
