"""Reads the quantised formats of the hub, without their libraries. Each layer's tensors become one lazy weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.loading.checkpoints import State
from buildtool.compiler.frontend.loading.lazy_weights import LazyWeight
from buildtool.compiler.frontend.loading.steps import Steps
from buildtool.compiler.ir.weight_formats import BLOCK, WeightKind
from buildtool.errors import Error

Settings = Mapping[str, Any]
Layer = dict[str, Tensor]  # its tensors, by the last part of their keys. A reader removes those that it uses

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of eight neighbouring outputs


class Unreadable(Exception):
    """It says what the checkpoint has that is not supported."""


def with_quantised_weights(state: State, settings: Settings, label: str, warn: Callable[[str], None]) -> State:
    is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = str(settings.get("quant_method") or ("bitsandbytes" if is_bnb else "an unnamed method"))
    layers: dict[str, Layer] = {}
    for key, value in state.items():
        prefix, _, last = key.rpartition(".")
        layers.setdefault(prefix, {})[last] = value
    orders: dict[bytes, tuple[Tensor, Tensor]] = {}  # layers with one input have one order, and can then be merged
    try:
        if method not in _READERS:
            raise Unreadable(f"which buildtool cannot read; it reads {', '.join(_READERS)}")
        for prefix, layer in layers.items():
            try:
                steps = _READERS[method](layer, settings)
            except (KeyError, RuntimeError, IndexError, ZeroDivisionError) as error:
                raise Unreadable(f"but the tensors of {prefix} do not fit that format: {error}") from None
            if steps and steps.order is not None:
                both = orders.setdefault(steps.order.numpy().tobytes(), (steps.order, steps.order.argsort().int()))
                steps = replace(steps, order=both[0], places=both[1])
            if steps and steps.group % BLOCK:
                raise Unreadable(f"in groups of {steps.group}, where buildtool reads multiples of {BLOCK}")
            layer |= {"weight": LazyWeight.of(steps)} if steps else {}
    except Unreadable as reason:
        raise Error(
            f"{label} is quantised with {method} (its quantization_config), {reason}. "
            "Build from the unquantised checkpoint, and set 'precision'"
        ) from None
    groups = (settings.get("config_groups") or {}).values()
    if method == "fp8" or settings.get("kv_cache_scheme") or any(each.get("input_activations") for each in groups):
        warn(f"{label} also quantises activations; the package keeps its weights, and activations follow 'precision'")
    unused = {"input_scale", "input_zero_point", "activation_scale", "k_scale", "v_scale"}
    return {
        f"{prefix}.{last}".lstrip("."): value
        for prefix, layer in layers.items()
        for last, value in layer.items()
        if last not in unused
    }


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """The fields of 32-bit words, along the last dimension and from the lowest bits up."""
    codes = words.contiguous().view(torch.uint8)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _kind(bits: int) -> WeightKind:
    if bits not in (4, 8):
        raise Unreadable(f"in {bits} bits, where buildtool reads 4 and 8")
    return "int4" if bits == 4 else "int8"


def _grouped(kind: WeightKind, steps: Tensor, scales: Tensor, zeros: Tensor | None, size: int, of: Any) -> Steps:
    """`of` may give each column's group."""
    depth = steps.shape[-1]
    size, order = size if size and size > 0 else depth, None
    if scales.shape != (*steps.shape[:-1], -(-depth // size)):
        raise RuntimeError(f"{list(steps.shape)} steps in groups of {size} have {list(scales.shape)} scales")
    if not scales.isfinite().all():
        raise RuntimeError("its scales hold NaN or infinity")
    if of is not None and not (of < 0).all() and not torch.equal(of.long(), torch.arange(depth) // size):
        order = of.argsort(stable=True)
        if not torch.equal(of[order].long(), torch.arange(depth) // size):
            raise RuntimeError("its groups are not all of one size")
        steps, order = steps[..., order], order.int()
    return replace(Steps.of(kind, steps, scales, zeros, size), order=order)


def _gptq(layer: Layer, settings: Settings) -> Steps | None:
    form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if form not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise Unreadable(f"in the layout '{form}', which is for one kernel")
    if "qweight" not in layer:
        return None
    words, scales, zero_words = layer.pop("qweight").T, layer.pop("scales").T, layer.pop("qzeros")
    # With `dynamic`, layers have settings of their own, which their shapes show.
    bits = 32 * zero_words.shape[1] // len(words) if settings.get("dynamic") else settings["bits"]
    kind, steps = _kind(bits), _unpacked(words, bits)
    size = steps.shape[1] // scales.shape[1] if settings.get("dynamic") else settings["group_size"]
    if form == "gptq":  # one was subtracted from each zero point, with borrows between them
        zero_words = zero_words + (0x11111111 if bits == 4 else 0x01010101)
    return _grouped(kind, steps, scales, _unpacked(zero_words, bits).T, size, layer.pop("g_idx", None))


def _awq(layer: Layer, settings: Settings) -> Steps | None:
    form = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if form != "gemm" or settings.get("bits", 4) != 4:
        raise Unreadable(
            f"in the layout '{form}' with {settings.get('bits', 4)} bits, where buildtool reads 4-bit 'gemm'"
        )
    if "qweight" not in layer:
        return None

    def by_output(words: Tensor) -> Tensor:
        return _unpacked(words, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    steps, zeros = by_output(layer.pop("qweight")), by_output(layer.pop("qzeros"))
    return _grouped("int4", steps, layer.pop("scales").T, zeros, settings.get("group_size", 128), None)


def _compressed_tensors(layer: Layer, settings: Settings) -> Steps | None:
    forms = {settings.get("format"), *(each.get("format") for each in (settings.get("config_groups") or {}).values())}
    known = {None, "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"}
    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if forms - known or is_sparse or settings.get("transform_config"):
        what = min(map(str, forms - known), default="sparse" if is_sparse else "transformed")
        raise Unreadable(f"in the layout '{what}', where buildtool reads packed, int8 and fp8 weights")
    if "weight_scale" not in layer:
        return None
    scales, zeros, groups = (
        layer.pop("weight_scale"),
        layer.pop("weight_zero_point", None),
        layer.pop("weight_g_idx", None),
    )
    if "weight_packed" in layer:
        words, (outputs, depth) = layer.pop("weight_packed"), layer.pop("weight_shape").tolist()
        widths = {each["weights"]["num_bits"] for each in settings["config_groups"].values()}
        bits = min(widths, key=lambda bits: abs(depth * bits - 32 * words.shape[1]))
        kind, steps = _kind(bits), _unpacked(words, bits)[:, :depth]
        if zeros is not None:
            zeros = (
                _unpacked(zeros.T, bits).T[:outputs] if zeros.dtype == torch.int32 else zeros.int() + (1 << bits - 1)
            )
    elif layer["weight"].dtype == torch.int8:
        kind, steps, zeros = "int8", layer.pop("weight").int() + 128, None if zeros is None else zeros.int() + 128
    else:
        kind, steps, zeros = "fp8", _fp8_codes(layer.pop("weight")), None
    blocks = next(filter(None, (x["weights"].get("block_structure") for x in settings["config_groups"].values())), None)
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    is_blocked = len(scales) != len(steps) and scales.numel() > 1
    height, size = blocks if blocks and is_blocked else (len(steps) // len(scales), steps.shape[1] // scales.shape[1])
    zeros = None if zeros is None else _for_each_row(zeros.reshape(scales.shape), height, len(steps))
    return _grouped(kind, steps, _for_each_row(scales, height, len(steps)), zeros, size, groups)


def _block_fp8(layer: Layer, settings: Settings) -> Steps | None:
    if (scales := layer.pop("weight_scale_inv", layer.pop("weight_scale", None))) is None:
        return None
    steps = _fp8_codes(layer.pop("weight"))
    height, size = settings.get("weight_block_size") or steps.shape
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales  # bytes are exponents
    scales = scales.float().reshape(-(-len(steps) // height), -1)
    return _grouped("fp8", steps, _for_each_row(scales, height, len(steps)), None, size, None)


def _fp8_codes(weight: Tensor) -> Tensor:
    if weight.dtype != torch.float8_e4m3fn:
        raise Unreadable(f"with weights of {str(weight.dtype).removeprefix('torch.')}, where buildtool reads e4m3fn")
    if ((codes := weight.view(torch.uint8)) & 0x7F == 0x7F).any():
        raise RuntimeError("its weights hold NaN")
    return codes


def _for_each_row(values: Tensor, height: int, rows: int) -> Tensor:
    return values.repeat_interleave(height, 0)[:rows]


_READERS: dict[str, Callable[[Layer, Settings], Steps | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _block_fp8,
}
