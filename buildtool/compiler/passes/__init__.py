"""Rewrites of the graph that keep its meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from buildtool.compiler.ir.dump import Dump
from buildtool.compiler.ir.graph import Function
from buildtool.compiler.ir.verify import verify_function
from buildtool.compiler.passes.attention import recognise_attention
from buildtool.compiler.passes.batch_norm import fold_batch_norm
from buildtool.compiler.passes.editing import tidy
from buildtool.compiler.passes.layer_norm import fold_layer_norms
from buildtool.compiler.passes.long_reductions import split_reductions
from buildtool.compiler.passes.parallel_linears import merge_parallel_linears

Pass = Callable[[Sequence[Function]], Sequence[Function]]  # over all entry points, since they share their weights


def _on_each(run: Callable[[Function], Function]) -> Pass:
    return lambda functions: tuple(map(run, functions))


PASSES: dict[str, Pass] = {
    "tidy": _on_each(tidy),
    "recognise_attention": _on_each(recognise_attention),
    "fold_batch_norm": _on_each(fold_batch_norm),
    "merge_parallel_linears": merge_parallel_linears,
    "split_reductions": _on_each(split_reductions),
    "fold_layer_norm": fold_layer_norms,
}


def optimise(functions: Sequence[Function], disabled: frozenset[str], dump: Dump) -> Sequence[Function]:
    for name, run in PASSES.items():
        if name not in disabled:
            functions = run(functions)
            for function in functions:
                dump(name, function)
                verify_function(function)
    return functions
