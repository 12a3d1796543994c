"""Runs a real GPU library without a GPU: the stand-in driver hands each launch to Triton's interpreter."""

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
from pathlib import Path

import numpy as np
import torch
from runtime import stand_in_hip
from runtime.stand_in_driver import TensorMap, plugged_in

from buildtool.compiler.backends import gpu
from buildtool.compiler.backends.gpu.backend import GpuBackend
from buildtool.compiler.backends.gpu.codegen.signature import Pointer, Size
from buildtool.compiler.toolchain.triton_internals import quick_interpreter
from buildtool.compiler.tuning.evaluation import narrowed, widened
from buildtool.targets import TARGETS


@functools.cache
def device_functions():
    """The kernels' helpers, with stand-ins where the interpreter is wrong (bfloat16) or lacking (libdevice, PTX)."""
    import triton
    import triton.experimental.gluon  # in Triton 3.6 it cannot be imported once the library below is wrapped anew
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle

    # Triton's own library was wrapped for compiling, if it was imported before the interpreter was asked for.
    for module in (tl, tl.standard):
        for name, member in list(vars(module).items()):
            if isinstance(member, triton.JITFunction):
                setattr(module, name, InterpretedFunction(member.fn))

    def tensor(array, dtype):
        kind = tl.block_type(dtype, list(array.shape)) if array.shape != (1,) else dtype
        return tl.tensor(TensorHandle(np.ascontiguousarray(array), dtype), kind)

    def like(x, array, dtype):
        return tl.tensor(
            TensorHandle(np.ascontiguousarray(array), dtype), x.type.with_element_ty(dtype) if x.shape else dtype
        )

    names = {tl.bfloat16: "bfloat16", tl.float8e4nv: "float8_e4m3fn", tl.float8e4b8: "float8_e4m3fnuz"}

    def widen(x):
        if x.dtype not in names:
            return x.to(tl.float32)
        return like(x, widened(x.handle.data, names[x.dtype]).astype(np.float32), tl.float32)

    def narrow(x, dtype):
        return like(x, narrowed(x.handle.data, names[dtype]), dtype) if dtype in names else x.to(dtype)

    def load(pointer, mask):
        pointer, mask = tl.broadcast(pointer, mask)
        return tl.load(pointer, mask, other=None if pointer.dtype.element_ty.is_fp8() else 0)

    def dot(left, right, sums, precision):
        if sums.dtype.is_int():
            whole = left.handle.data.astype(np.int32) @ right.handle.data.astype(np.int32)
            return like(sums, sums.handle.data + whole, tl.int32)
        return like(sums, sums.handle.data + widen(left).handle.data @ widen(right).handle.data, tl.float32)

    def across(combine):
        return lambda x: tensor(combine.reduce(x.handle.data, 1, x.handle.data.dtype, keepdims=True), x.dtype)

    class Libdevice:
        def __getattr__(self, name):
            def function(*arguments):
                first = max(arguments, key=lambda x: math.prod(x.shape) + len(x.shape))
                operands = [torch.from_numpy(x.handle.data.copy()) for x in arguments]
                result = getattr(torch, {"rint": "round"}.get(name, name))(*operands).numpy()
                return (
                    tensor(result, first.dtype)
                    if len(arguments) > 1 and first.shape and result.shape != (1,)
                    else like(first, result, first.dtype)
                )

            return function

    device = load_module("device_for_the_interpreter", os.path.join(gpu.__path__[0], "device", "triton_library.py"))
    vars(device).update(load=load, load_once=load, widen=widen, narrow=narrow, dot=dot, libdevice=Libdevice())
    vars(device).update(pdl_wait=lambda: None, pdl_trigger=lambda: None)
    vars(device).update(prefetch=lambda *_: None, prefetch_runs=lambda *_: None)
    vars(device).update(exp2=lambda x: tl.exp2(x), reciprocal=lambda x: 1.0 / x, rough_tanh=Libdevice().tanh)
    vars(device).update(across_max=across(np.maximum), across_min=across(np.minimum), across_mul=across(np.multiply))
    return device


@functools.cache
def weight_only_functions():
    """Its inline PTX and its bfloat16 arithmetic run only on a GPU, so the portable decoding stands in."""
    module = load_module("weight_only_for_the_interpreter", os.path.join(gpu.__path__[0], "device", "weight_only.py"))
    vars(module).update(bt=device_functions(), decode_in_halves=module.decode)
    return module


@functools.cache
def cluster_functions():
    from compiler.clusters import DistributedSharedMemory

    module = load_module("clusters_for_the_interpreter", os.path.join(gpu.__path__[0], "device", "clusters.py"))
    module.memory = memory = DistributedSharedMemory()
    vars(module).update({name: getattr(memory, name) for name in ("open_room", "send", "await_sums", "receive")})
    return module


def load_module(name, path):
    import triton

    specification = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(specification)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        specification.loader.exec_module(module)
    return module


@functools.cache
def interpreted(path, name):
    device_functions()
    if "gluon" in Path(path).read_text():
        from compiler.gluon import simulated

        return simulated(path, name, device_functions(), cluster_functions())
    module = load_module(name, path)
    module.bt, module.wo, module.cl = device_functions(), weight_only_functions(), cluster_functions()
    return getattr(module, name)


def memory(address, dtype, elements=1):
    dtype = getattr(torch, "int8" if dtype == "bool" else dtype)
    return torch.frombuffer((ctypes.c_char * (elements * dtype.itemsize)).from_address(address or 16), dtype=dtype)


def arguments_of(source, pointers):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle
    from triton.tools.tensor_descriptor import TensorDescriptor

    pointers = iter(pointers)
    for argument in source.arguments:
        if isinstance(argument, Pointer):
            address = ctypes.c_uint64.from_address(next(pointers)).value
            assert address % argument.divisor == 0
            kind = tl.str_to_ty(argument.triton_type, None)
            yield tl.tensor(TensorHandle(np.array([address], np.uint64), kind), kind)
        elif isinstance(argument, Size):
            value = getattr(ctypes, f"c_int{argument.bits}").from_address(next(pointers)).value
            kind = getattr(tl, f"int{argument.bits}")
            yield tl.tensor(TensorHandle(np.array([value], f"int{argument.bits}"), kind), kind)
        else:
            address, *_ = [next(pointers) for _ in argument.widths]
            found = TensorMap.from_address(address)
            base = memory(found.base, argument.dtype, (found.rows - 1) * found.row_stride + found.columns)
            yield TensorDescriptor(base, [found.rows, found.columns], [found.row_stride, 1], list(argument.box))


@contextlib.contextmanager
def interpreting(program, tuning, build_env):
    target = TARGETS[program.target]
    binaries = {
        binary.source.name: binary for binary in GpuBackend(target, build_env).binaries(program, tuning).values()
    }

    def launch(name, blocks, pointers):
        binary, driver.last_grid = binaries[name], blocks
        kernel = interpreted(str(binary.path.with_suffix(".py")), name)
        with quick_interpreter():
            for _ in cluster_functions().memory.runs(binary.source.cluster):
                kernel[(blocks,)](*arguments_of(binary.source, pointers))

    if target.is_amd:
        plugged = stand_in_hip.plugged_in(launch, target.name)
    else:
        plugged = plugged_in(launch, lambda name: binaries[name].widths, target.capability)
    with plugged as driver:
        yield driver
