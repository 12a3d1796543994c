"""One C file for each kernel. GEMMs and attention are callbacks for the hand-written drivers in `support`."""

from __future__ import annotations

from collections.abc import Sequence

from buildtool.compiler.backends.c_text import c_index, c_type, size_name
from buildtool.compiler.backends.cpu.loops import LoopWriter
from buildtool.compiler.backends.cpu.values import Values
from buildtool.compiler.backends.emitter import indented
from buildtool.compiler.backends.launcher import arguments_structure, pointer_type, unpacked_sizes
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import PAGE
from buildtool.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    product,
)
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
    Store,
)
from buildtool.compiler.ir.term import find, substitute
from buildtool.compiler.ir.value import TRUE, Load, Value
from buildtool.compiler.ir.weight_formats import Dequantised
from buildtool.compiler.lowering.rules import CpuRules
from buildtool.targets import CpuTarget


def declaration(kernel: Kernel, name: str) -> list[str]:
    """The kernel's arguments and its prototype, for its own file and for its caller's."""
    return [*arguments_structure(kernel, name), f"{_signature(name)};"]


def microkernel_set(kernel: Kernel) -> str | None:
    """Its name in support/microkernels.h."""
    body = kernel.body
    if not body.is_tiled:
        return None
    if isinstance(body, Gemm) and isinstance(body.right, Dequantised):
        return body.right.format.kind
    if body.arithmetic == "int8":
        return "words" if kernel.dtypes[body.operands[0].buffer] == "int16" else "bytes"
    return "pairs" if body.arithmetic == "bfloat16" else kernel.dtypes[body.operands[1].buffer]


def runs_on_amx(body: Gemm, target: CpuTarget) -> bool:
    is_plain = isinstance(body.right, Load)
    return is_plain and CpuRules(target).uses_amx(body.arithmetic, body.tap.extent, body.depth.extent)


def weight_only_driver(body: Gemm) -> str | None:
    """The stem of its file in `support`."""
    if isinstance(body.right, Load):
        return None
    return "integer_gemm" if body.arithmetic == "int8" else "decoding_gemm"


def _signature(name: str) -> str:
    return f"void {name}(bt_frame *frame, const {name}_arguments *arguments, const int32_t *configuration)"


class KernelWriter:
    """It has a method for each kind of body, which writes the callbacks and returns the statements that launch them."""

    def __init__(self, kernel: Kernel, name: str, target: CpuTarget) -> None:
        self.kernel, self.name, self.target, self.lanes = kernel, name, target, target.lanes
        self.lines: list[str] = []

    def source(self, launch: list[str]) -> str:
        lines = ['#include "kernel.h"', "", *declaration(self.kernel, self.name), "", *self.lines]
        return "\n".join(
            [*lines, f"{_signature(self.name)} {{", *indented(unpacked_sizes(self.kernel) + launch), "}", ""]
        )

    def _values(self) -> Values:
        return Values(self.kernel, self.lanes)

    def _function(self, result: str, name: str, parameters: str, values: Values) -> None:
        body = values.scopes[0].lines
        words = set("".join(c if c.isalnum() or c == "_" else " " for c in " ".join(body)).split())
        fields = {p.name: f"{pointer_type(p)}restrict" for p in self.kernel.parameters}
        fields |= {size_name(symbol): "const int64_t" for symbol in self.kernel.sizes}
        unpacked = [f"{kind} {field} = arguments->{field};" for field, kind in fields.items() if field in words]
        lines = [f"const {self.name}_arguments *arguments = untyped;", *unpacked, *body]
        self.lines += [f"static {result} {name}(const void *untyped, {parameters}) {{", *indented(lines), "}", ""]

    def loop(self, body: Loop) -> list[str]:
        values = self._values()
        tasks = LoopWriter(values, body).write()
        self._function("void", "run_task", "int64_t task, void *scratch", values)
        points = product(axis.extent for axis in body.axes)
        empty = [f"if ({c_index(points)} <= 0) return;"] if points.bounds[0] <= 0 else []
        return [*empty, f"bt_parallel(frame, run_task, arguments, {tasks});"]

    def routine(self, body: Routine) -> list[str]:
        places: list[Load | Store] = [*body.tensors, *body.stores]
        arguments = [*(f"arguments->{x.buffer} + {c_index(x.index[0])}" for x in places), *map(c_index, body.sizes)]
        return [f"bt_{body.name}(frame, {', '.join(arguments)});"]

    def _block_function(self, name: str, leading: Sequence[Axis], row: Axis, column: Axis, score: Value | None) -> None:
        """A pass over a block of results: the epilogue; or attention's scores, changed where they are."""
        values = self._values()
        values.line("const bt_block b = *block;")
        values.line(
            *(
                f"const int64_t {axis.name} = b.{field};"
                for axis, field in zip(leading, ("outer", "inner"), strict=False)
            )
        )
        with values.loop(row, "b.first_row", "b.first_row + b.rows"):
            values.line("float *results = b.values + (row - b.first_row) * b.stride - b.first_column;")
            end = "bt_ceil_div(b.first_column + b.columns, BT_LANES)"
            with values.vector_loop(column, "b.first_column / BT_LANES", end) as bindings:
                values.slot_address = f"results + {column.name}_vector * BT_LANES"
                if microkernel_set(self.kernel) in ("bytes", "words"):
                    values.line(f"bt_convert_sums({values.slot_address});")
                if score:
                    changed = values.vector(substitute(score, bindings))
                    values.line(f"v_store_float32({values.slot_address}, {changed}, BT_LANES);")
                else:
                    values.store_all(self.kernel.body.stores, bindings)
        self._function("void", name, "const bt_block *block", values)

    def _prefetch_function(self, body: Gemm) -> None:
        values, first = self._values(), Axis("first_column", body.column.extent)
        accesses: list[Load | Store] = [*find(Load, *body.stores), *body.stores]
        values.line("const int64_t group = block->outer, first_column = block->first_column;")
        with values.loop(body.row, "block->first_row", "block->first_row + block->rows"):
            for each in (x for x in accesses if body.row in x.index[0].free_axes and x.free_axes <= set(body.axes)):
                if each.index[0].stride(body.column) is ONE and not each.index[0].buffers_read:
                    start = values.address(each.buffer, substitute(each.index[0], {body.column: first.index}))
                    size = dtypes.BYTES[self.kernel.dtypes[each.buffer]]
                    values.line(f"bt_prefetch_run({start}, block->columns * {size}, {int(isinstance(each, Store))});")
        self._function("void", "prefetch", "const bt_block *block", values)

    def grouped_gemm(self, body: GroupedGemm) -> list[str]:
        values = self._values()
        values.line(f"return (bt_group){{{values.index(body.rows_end)}, {values.index(body.matrix)}}};")
        self._function("bt_group", "describe", "int64_t group", values)
        return self.gemm(body, f", describe, {c_index(body.typical_rows)}")

    def gemm(self, body: Gemm, grouping: str = "") -> list[str]:
        values, left = self._values(), substitute(body.left, {body.depth: ZERO})
        assert isinstance(left, Load)
        with values.loop(body.row, "first_row", "first_row + rows"), values.loop(body.tap, unroll=True):
            start = values.address(left.buffer, left.index[0])
            start = start if left.guard is TRUE else f"{values.value(left.guard)} ? {start} : zeros"
            values.line(f"starts[tap * rows + row - first_row] = {start};")
        if left.guard is not TRUE:
            self.lines += [
                f"static {c_type(self.kernel.dtypes[left.buffer])} zeros[{body.depth.extent.bounds[1]}];",
                "",
            ]
        self._function("void", "locate", "int64_t group, int64_t first_row, int64_t rows, const void **starts", values)
        self._block_function("epilogue", [body.group], body.row, body.column, None)
        self._prefetch_function(body)
        extents = ", ".join(c_index(axis.extent) for axis in (*body.axes, body.tap, body.depth))
        right = f"(const char *)arguments->{body.stored_right.buffer}"
        fields = f"arguments, {extents}, {right}, locate, epilogue, prefetch{grouping}"
        call = f"bt_run_gemm(frame, &gemm, &bt_tiles_{microkernel_set(self.kernel)}, configuration);"
        if runs_on_amx(body, self.target):
            call = f"bt_run_amx_gemm_{microkernel_set(self.kernel)}(frame, &gemm, configuration);"
        elif isinstance(weight := body.right, Dequantised):
            parts = (f"arguments->{x.buffer}, BT_GROUP_{self.kernel.dtypes[x.buffer]}" for x in weight.loads[1:])
            groups = f"&(bt_weight_groups){{{weight.format.group}, {', '.join(parts)}}}"
            call = f"bt_run_{weight_only_driver(body)}_{weight.format.kind}(frame, &gemm, {groups}, configuration);"
        return [f"const bt_gemm gemm = {{{fields}}};", call]

    def attention(self, body: Attention) -> list[str]:
        values = self._values()
        return self._attend(body, values, self._rows(values, body), [])

    def paged_attention(self, body: PagedAttention) -> list[str]:
        self._row_function("keys_start", body.keys_start)
        if body.sink:
            values = self._values()
            values.line(f"return {values.value(body.sink)};")
            self._function("float", "sink", "int64_t batch, int64_t head, int64_t row", values)
        values, page = self._values(), Axis("page", body.key_axis.extent // PAGE)
        rows = self._rows(values, body)
        for x, inner in ((body.key, body.depth), (body.value, body.column)):
            start = values.address(x.buffer, substitute(x.index[0], {body.key_axis: page.index * PAGE, inner: ZERO}))
            rows.append(
                (f"(const char *)({start})", c_index(inner.extent * dtypes.BYTES[self.kernel.dtypes[x.buffer]]))
            )
        return self._attend(body, values, rows, [str(PAGE), "keys_start", "sink" if body.sink else "NULL"])

    def _attend(self, body: Attention, locating: Values, rows: list[tuple[str, str]], paging: list[str]) -> list[str]:
        starts, steps = zip(*rows, strict=True)
        locating.line("return (bt_head){", *indented(f"{field}," for field in starts + steps), "};")
        self._function("bt_head", "locate", "int64_t batch, int64_t head, int64_t page", locating)
        self._row_function("keys_end", body.keys_end)
        self._block_function("score", [body.batch, body.head], body.row, body.key_axis, body.score)
        self._block_function("epilogue", [body.batch, body.head], body.row, body.column, None)
        axes = body.batch, body.head, body.row, body.key_axis, body.depth, body.column
        fields = ["arguments", *(c_index(axis.extent) for axis in axes), f"BT_{body.variant.upper()}"]
        fields += ["locate", "keys_end", "score", "epilogue", *paging]
        return [
            f"const bt_attention attention = {{{', '.join(fields)}}};",
            f"bt_attend_{microkernel_set(self.kernel)}(frame, &attention, configuration);",
        ]

    def _row_function(self, name: str, result: Index) -> None:
        values = self._values()
        values.line(f"return {values.index(result)};")
        self._function("int64_t", name, "int64_t batch, int64_t row", values)

    def _rows(self, values: Values, body: Body) -> list[tuple[str, str]]:
        """Where each operand starts, and the bytes from one of its rows to the next."""
        return [
            (
                f"(const char *)({values.address(x.buffer, substitute(x.index[0], {sequence: ZERO, inner: ZERO}))})",
                values.index((x.index[0].stride(sequence) or ZERO) * dtypes.BYTES[self.kernel.dtypes[x.buffer]]),
            )
            for x, sequence, inner in body.operand_layouts
            if sequence
        ]

    def attention_backward(self, body: AttentionBackward) -> list[str]:
        values = self._values()
        for number, (start, step) in enumerate(self._rows(values, body)):
            values.line(f"operands[{number}] = (bt_rows){{{start}, {step}}};")
        self._function("void", "locate", "int64_t group, int64_t fold, bt_rows *operands", values)
        self._block_function("weigh", [body.group, body.fold], body.row, body.key_axis, body.weight)
        self._block_function("epilogue", [body.group], body.row, body.column, None)
        extents, depths = (
            ", ".join(c_index(axis.extent) for axis in axes)
            for axes in ((body.group, body.fold, body.row, body.key_axis, body.column), body.depths)
        )
        fields = f"arguments, {extents}, {{{depths}}}, {len(body.pairs)}, {int(bool(body.value))}"
        fields += f", locate, weigh, epilogue, {', '.join(map(c_index, body.band))}"
        return [f"const bt_attention_backward job = {{{fields}}};", "bt_run_attention_backward(frame, &job);"]
