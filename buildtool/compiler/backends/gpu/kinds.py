"""Each kind of kernel on a GPU: which configurations it has, and what writes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from buildtool.compiler.backends.gpu.codegen.attention import AttentionWriter
from buildtool.compiler.backends.gpu.codegen.attention_backward import AttentionBackwardWriter
from buildtool.compiler.backends.gpu.codegen.depthwise import DepthwiseWriter, shared_window
from buildtool.compiler.backends.gpu.codegen.gemm import GemmWriter
from buildtool.compiler.backends.gpu.codegen.grouped_gemm import GroupedGemmWriter
from buildtool.compiler.backends.gpu.codegen.loops import PointwiseWriter
from buildtool.compiler.backends.gpu.codegen.paged_attention import PagedAttentionWriter
from buildtool.compiler.backends.gpu.codegen.paged_decode import PagedDecodeWriter
from buildtool.compiler.backends.gpu.codegen.preloading_gemm import PreloadingGemmWriter, preloads
from buildtool.compiler.backends.gpu.codegen.reductions import ReductionWriter, reduces_rows
from buildtool.compiler.backends.gpu.codegen.signature import AMD_OPTIONS
from buildtool.compiler.backends.gpu.codegen.specialised import SpecialisedWriter
from buildtool.compiler.backends.gpu.codegen.specialised_attention import SpecialisedAttentionWriter
from buildtool.compiler.backends.gpu.codegen.specialised_gemm import SpecialisedGemmWriter
from buildtool.compiler.backends.gpu.codegen.user_kernel import UserKernelWriter
from buildtool.compiler.backends.gpu.codegen.weight_only import WeightOnlyGemmWriter, WeightOnlyGroupedGemmWriter
from buildtool.compiler.backends.gpu.codegen.writer import Writer
from buildtool.compiler.backends.gpu.search import configurations as search
from buildtool.compiler.backends.gpu.search.grouped_gemm import grouped_gemm
from buildtool.compiler.backends.gpu.search.reductions import reduction
from buildtool.compiler.backends.gpu.search.weight_only import weight_only_gemm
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
    PagedDecode,
    UserKernel,
)
from buildtool.compiler.ir.program import Configuration
from buildtool.compiler.ir.weight_formats import Dequantised
from buildtool.targets import GpuTarget


@dataclass(frozen=True)
class GpuKind:
    propose: Callable[[Problem[Any, GpuTarget]], list[Settings]]  # the most promising first
    writer: type[Writer[Any]]
    specialised: type[SpecialisedWriter[Any]] | None = None  # for configurations with `warp_specialise`
    has_cost_model: bool = False
    is_fixed: bool = False  # its one configuration is its author's


_POINTWISE = GpuKind(search.pointwise, PointwiseWriter)
_REDUCTION = GpuKind(reduction, ReductionWriter)
_DEPTHWISE = GpuKind(search.depthwise, DepthwiseWriter)
_WEIGHT_ONLY: dict[type[Body], GpuKind] = {
    Gemm: GpuKind(weight_only_gemm, WeightOnlyGemmWriter, has_cost_model=True),
    GroupedGemm: GpuKind(weight_only_gemm, WeightOnlyGroupedGemmWriter, has_cost_model=True),
}
_KINDS: dict[type[Body], GpuKind] = {
    Gemm: GpuKind(search.gemm, GemmWriter, SpecialisedGemmWriter, has_cost_model=True),
    GroupedGemm: GpuKind(grouped_gemm, GroupedGemmWriter, has_cost_model=True),
    Attention: GpuKind(search.attention, AttentionWriter, SpecialisedAttentionWriter),
    PagedAttention: GpuKind(search.paged_attention, PagedAttentionWriter),
    PagedDecode: GpuKind(search.paged_decode, PagedDecodeWriter),
    AttentionBackward: GpuKind(search.attention_backward, AttentionBackwardWriter),
    UserKernel: GpuKind(search.user_kernel, UserKernelWriter, is_fixed=True),
}


def kind_of(body: Body) -> GpuKind:
    if isinstance(body, Loop):
        return _REDUCTION if reduces_rows(body) else _DEPTHWISE if shared_window(body) else _POINTWISE
    return (_WEIGHT_ONLY if isinstance(body, Gemm) and isinstance(body.right, Dequantised) else _KINDS)[type(body)]


def writer_of(kernel: Kernel, settings: Mapping[str, int], target: GpuTarget) -> type[Writer[Any]]:
    kind = kind_of(kernel.body)
    if kind.specialised and settings.get("warp_specialise"):
        return kind.specialised
    return PreloadingGemmWriter if preloads(kernel, settings, target) else kind.writer


def candidates(
    kernel: Kernel, sizes: Mapping[str, int], target: GpuTarget, most: int, wide: bool
) -> list[Configuration]:
    found = kind_of(kernel.body).propose(Problem(kernel, kernel.body, sizes, target, most, wide))
    if target.is_amd and kernel.body.is_tiled:
        found = [settings | {name: search.UNSCORED[name][0] for name in AMD_OPTIONS} for settings in found]
    return list(dict.fromkeys(tuple(settings.items()) for settings in found))[:most]
