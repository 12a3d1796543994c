"""The GPU back end: Triton kernels, compiled ahead of time and embedded in the library."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from buildtool.compiler.backends.c_text import c_index, c_string
from buildtool.compiler.backends.emitter import indented
from buildtool.compiler.backends.gpu import kinds
from buildtool.compiler.backends.gpu.bench import Driver
from buildtool.compiler.backends.gpu.codegen.signature import SCRATCH, Pointer, Size, TensorMap
from buildtool.compiler.backends.gpu.compiling.pool import Binary, compile_all, tools_digest
from buildtool.compiler.backends.gpu.kernels import gather_source, kernel_source
from buildtool.compiler.backends.gpu.search import configurations, legality, row_buckets
from buildtool.compiler.backends.interface import DeviceCode, Variant
from buildtool.compiler.backends.launcher import arguments_structure, launcher, unpacked_sizes
from buildtool.compiler.ir import dtypes, serialise
from buildtool.compiler.ir.kernel import Gemm, Kernel
from buildtool.compiler.ir.program import Choice, Configuration, Program, RowBuckets, Tuning, bucketed_rows
from buildtool.compiler.options import BuildEnvironment
from buildtool.compiler.toolchain.c_compiler import Unit
from buildtool.errors import CompileError
from buildtool.host import why_driver_is_too_old
from buildtool.targets import GpuTarget

_GATHER_RANK, _GATHER_BLOCK = 8, 1024  # as in program.h
_MULTIPROCESSORS = "frame->multiprocessors"
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


class GpuBackend:
    bench = "buildtool.compiler.backends.gpu.bench:GpuBench"
    compiles_each_candidate = True

    def __init__(self, target: GpuTarget, build_env: BuildEnvironment) -> None:
        self._target, self._build_env = target, build_env

    def candidates(
        self, kernel: Kernel, sizes: Mapping[str, int], most: int, wide: bool = False
    ) -> list[Configuration]:
        return kinds.candidates(kernel, sizes, self._target, most, wide)

    def variations(self, configuration: Configuration) -> list[Configuration]:
        settings = dict(configuration)
        changes = ((name, value) for name in settings for value in configurations.UNSCORED.get(name, ())[1:])
        return [tuple((settings | {name: value}).items()) for name, value in changes]

    def can_score(self, kernel: Kernel, proposed: Configuration, changes: Configuration) -> bool:
        changed = {name for name, _ in set(changes) - set(proposed)}
        return changed.isdisjoint(configurations.UNSCORED) and kinds.kind_of(kernel.body).has_cost_model

    def row_buckets(self, kernel: Kernel, timed: Sequence[tuple[Mapping[str, int], Configuration]]) -> RowBuckets:
        return row_buckets.plan_row_buckets(kernel, timed, self._target)

    def why_illegal(self, kernel: Kernel, configuration: Configuration) -> str | None:
        if kinds.kind_of(kernel.body).is_fixed:
            return None
        return next(legality.faults(kernel, dict(configuration), self._target), None)

    def refusals(self, variants: Sequence[Variant]) -> list[str | None]:
        return [None if isinstance(result, Binary) else str(result) for result in self._compile(variants)]

    def identity(self) -> str:
        return repr((self._target.name, Driver().describe(), tools_digest()))

    def runnables(self, variants: Sequence[Variant]) -> list[Any]:
        results = self._compile(variants)
        if reason := why_driver_is_too_old(self._oldest_driver(each for each in results if isinstance(each, Binary))):
            raise CompileError(f"the kernels that this Triton makes for {self._target.name} cannot be timed: {reason}")
        return [
            [str(result.path), serialise.dumps(result.source)] if isinstance(result, Binary) else result
            for result in results
        ]

    def _oldest_driver(self, binaries: Iterable[Binary]) -> int:
        return max((self._target.oldest_driver(binary.image) for binary in binaries), default=0)

    def _compile(self, variants: Sequence[Variant]) -> list[Binary | CompileError]:
        return compile_all(
            [kernel_source(variant, self._target) for variant in variants], self._target, self._build_env
        )

    def binaries(self, program: Program, tuning: Tuning) -> dict[Variant | None, Binary]:
        """Each variant that the program uses. The runtime's own kernel is under None."""
        variants = dict.fromkeys(
            Variant(kernel, name, configuration)
            for kernel, name in program.kernel_names.items()
            for configuration in tuning.by_kernel[kernel.digest].in_use
        )
        sources = [
            gather_source(_GATHER_RANK, _GATHER_BLOCK),
            *(kernel_source(each, self._target) for each in variants),
        ]
        found = {}
        for variant, source, result in zip(
            [None, *variants], sources, compile_all(sources, self._target, self._build_env), strict=True
        ):
            if not isinstance(result, Binary):
                raise CompileError(f"the kernel {source.name} cannot be built: {result}")
            found[variant] = result
        return found

    def device_code(self, program: Program, tuning: Tuning) -> DeviceCode:
        binaries = self.binaries(program, tuning)
        numbers = {variant: number for number, variant in enumerate(binaries)}
        images = "".join(
            f"const unsigned char {_image(binary)}[] __attribute__((aligned(16))) =\n{_bytes(binary.image)};\n"
            for binary in binaries.values()
        )
        code = DeviceCode(
            [Unit("images", images)],
            [f"extern const unsigned char {_image(binary)}[];" for binary in binaries.values()],
        )
        code.sources = {f"{binary.source.name}.py": binary.source.text for binary in binaries.values()}
        for kernel, name in program.kernel_names.items():
            choice = tuning.by_kernel[kernel.digest]
            variants = [Variant(kernel, name, configuration) for configuration in choice.in_use]
            cases = []
            for variant in dict.fromkeys(variants):
                labels = " ".join(f"case {point}:" for point, other in enumerate(variants) if other == variant)
                cases += [f"{labels} {{", *indented(_launch(binaries[variant], numbers[variant])), "}"]
            body = [
                *unpacked_sizes(kernel),
                "int status;",
                f"switch ({_selector(kernel, choice)}) {{",
                "default:",
                *cases,
                "}",
            ]
            code.declarations += arguments_structure(kernel, name) + launcher(name, body)
        records = ",\n        ".join(map(_record, binaries.values()))
        code.program_fields = {"gpu_kernel_count": len(binaries), "gpu_gather_kernel": numbers[None]}
        code.program_fields["oldest_driver"] = self._oldest_driver(binaries.values())
        code.program_fields["gpu_kernels"] = f"(const bt_gpu_kernel[]){{{records}}}"
        if scratch_bytes := max(binary.source.scratch_bytes for binary in binaries.values()):
            code.program_fields["gpu_scratch_bytes"] = scratch_bytes
        return code


def _selector(kernel: Kernel, choice: Choice) -> str:
    """C for the number of the configuration that a call uses."""
    if not choice.row_buckets:
        return "point"
    assert isinstance(kernel.body, Gemm)
    rows = c_index(bucketed_rows(kernel.body))
    return " + ".join(["0", *(f"({rows} > {most})" for most, _ in choice.row_buckets[:-1])])


def _image(binary: Binary) -> str:
    return f"bt_image_{binary.source.name}"


def _bytes(image: bytes) -> str:
    """As a string, which a C compiler reads far faster than a list of numbers."""
    return "\n".join(
        '"' + "".join(map(_ESCAPES.__getitem__, image[at : at + 1024])) + '"' for at in range(0, len(image), 1024)
    )


def _record(binary: Binary) -> str:
    widths = f"{len(binary.widths)}, (const uint8_t[]){{{', '.join(map(str, binary.widths))}}}"
    fields = c_string(binary.source.name), _image(binary), binary.threads, binary.shared_bytes, widths
    return f"{{{', '.join(map(str, fields))}, {int(binary.source.uses_pdl)}}}"


def _launch(binary: Binary, number: int) -> list[str]:
    source = binary.source
    blocks = c_index(source.blocks)
    lines, values = [f"if ({blocks} <= 0) return 0;"] if source.blocks.bounds[0] <= 0 else [], []
    if source.resident:
        blocks = f"bt_min({blocks}, {source.resident} * {_MULTIPROCESSORS})"
    for argument in source.arguments:
        if argument == SCRATCH:
            values.append("&frame->gpu_scratch")
        elif isinstance(argument, Pointer):
            values.append(f"(void *)&arguments->{argument.name}")
        elif isinstance(argument, Size):
            values.append(f"&(int{argument.bits}_t){{{c_index(argument.value)}}}")
        else:
            assert isinstance(argument, TensorMap)
            rows, columns, stride = map(c_index, (argument.rows, argument.columns, argument.row_stride))
            base = f"arguments->{argument.buffer} + {c_index(argument.start)}, {dtypes.BYTES[argument.dtype]}"
            shape = f"{rows}, {columns}, {stride}, {argument.box[0]}, {argument.box[1]}"
            lines.append(f"bt_tensor_map {argument.name};")
            lines.append(f"if ((status = bt_gpu_tensor_map(frame, &{argument.name}, {base}, {shape}))) return status;")
            values += [
                f"&{argument.name}",
                f"&(int32_t){{{rows}}}",
                f"&(int32_t){{{columns}}}",
                f"&(int64_t){{{stride}}}",
                "&(int64_t){1}",
            ]
    values += ["&(void *){NULL}"] * (len(binary.widths) - len(values))
    return [*lines, f"return bt_gpu_launch(frame, launch, {number}, {blocks}, (void *[]){{{', '.join(values)}}});"]
