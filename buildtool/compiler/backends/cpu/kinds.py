"""Each kind of kernel on a CPU: which configurations it has, what writes it, and the hand-written C that it calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from buildtool.compiler.backends.cpu import configurations as search
from buildtool.compiler.backends.cpu.kernels import KernelWriter, microkernel_set, runs_on_amx, weight_only_driver
from buildtool.compiler.backends.ranking import Problem, Settings
from buildtool.compiler.ir.kernel import (
    Attention,
    AttentionBackward,
    Body,
    Gemm,
    GroupedGemm,
    Kernel,
    Loop,
    PagedAttention,
    Routine,
)
from buildtool.targets import CpuTarget

Support = list[tuple[str, str | None]]  # files in `support`, each with the set of microkernels to compile it for


@dataclass(frozen=True)
class CpuKind:
    write: Callable[[KernelWriter, Any], list[str]]
    support: Callable[[Kernel, Any, CpuTarget], Support] = lambda *_: []
    # The most promising first. The drivers read a configuration's values in the order of its keys.
    propose: Callable[[Problem[Any, CpuTarget]], list[Settings]] = lambda _: [{}]


def _gemm_support(kernel: Kernel, body: Gemm, target: CpuTarget) -> Support:
    name = microkernel_set(kernel)
    if driver := weight_only_driver(body):
        return [(f"{driver}.c", name), *[("microkernels.c", "float32")] * (body.arithmetic != "int8")]
    return [("amx.c", name)] if runs_on_amx(body, target) else [("microkernels.c", name), ("gemm.c", None)]


def _attention_support(kernel: Kernel, *_: object) -> Support:
    name = microkernel_set(kernel)
    return [("microkernels.c", name if name == "pairs" else "float32"), ("attention.c", name)]


def _attention_backward_support(kernel: Kernel, *_: object) -> Support:
    return [(file, microkernel_set(kernel)) for file in ("microkernels.c", "attention_backward.c")]


KINDS: dict[type[Body], CpuKind] = {
    Loop: CpuKind(KernelWriter.loop),
    Routine: CpuKind(KernelWriter.routine, lambda _, body, __: [(f"{body.name.partition('_')[0]}.c", None)]),
    Gemm: CpuKind(KernelWriter.gemm, _gemm_support, search.gemm),
    GroupedGemm: CpuKind(KernelWriter.grouped_gemm, _gemm_support, search.grouped_gemm),
    Attention: CpuKind(KernelWriter.attention, _attention_support, search.attention),
    PagedAttention: CpuKind(KernelWriter.paged_attention, _attention_support, search.paged_attention),
    AttentionBackward: CpuKind(KernelWriter.attention_backward, _attention_backward_support),
}
