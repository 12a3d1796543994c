"""Runs samples from PyTorch's `op_db`, many to a library. The sweep and its slice in the tests share this."""

import contextlib
import functools
import io
import logging
import random
import re
from dataclasses import dataclass

import torch
from compiler.harness import capture, compiled
from torch.utils import _pytree

from buildtool.compiler.frontend.eager.ties import StableOrder
from buildtool.compiler.frontend.translation.operators.randomness import SeededDraws
from buildtool.errors import CompileError

_LEFT_OUT = {
    "sparse": r"sparse\..*|to_sparse",
    "random": r"bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal.*|rand.*|uniform"
    r"|nn\.functional\.(dropout.*|alpha_dropout|feature_alpha_dropout\.with_train|rrelu|fractional_max_pool.d)",
    "uninitialised": r"(new_)?empty.*|resize_(as_)?",
    "CUDA only": r"jiterator.*",
}
# PyTorch's own limits for comparing two implementations; for float32, the accuracy gate's.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1e-4, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def operators(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if dtype in op.supported_dtypes("cpu")]


def left_out_because(op):
    return next((reason for reason, names in _LEFT_OUT.items() if re.fullmatch(names, op.full_name)), None)


def verdict(record):
    """An operator is as good as its worst sample."""
    if "left_out" in record:
        return "left out"
    found = {outcome[0] for outcome in record["outcomes"].values()}
    return next((kind for kind in ("wrong", "error", "refused", "passed") if kind in found), "not exported")


def _as_reals(x):
    """A library takes and returns complex numbers as pairs."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _as_given(x, original):
    return torch.view_as_complex(x) if original.is_complex() else x


@dataclass(eq=False)
class Sample:
    op: object
    number: int
    sample: object

    @functools.cached_property
    def _flat(self):
        arguments = self.sample.input, self.sample.args, self.sample.kwargs
        return _pytree.tree_flatten(arguments, is_leaf=lambda part: isinstance(part, torch.Size))

    @functools.cached_property
    def tensors(self):
        """Dense copies, as the library sees its inputs."""
        found = [leaf for leaf in self._flat[0] if isinstance(leaf, torch.Tensor)]
        return [_as_reals(leaf.detach()).clone(memory_format=torch.contiguous_format) for leaf in found]

    def __call__(self, tensors):
        given, (leaves, structure) = iter(tensors), self._flat
        filled = [_as_given(next(given), leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, arguments, keywords = _pytree.tree_unflatten(filled, structure)
        results = _pytree.tree_leaves(self.op.op(first, *arguments, **keywords))
        return [
            _as_reals(each if isinstance(each, torch.Tensor) else torch.full((), each))
            for each in results
            if each is not None
        ]

    def eager(self, widened=False):
        with StableOrder():
            return self([x.double() if widened and x.is_floating_point() else x.clone() for x in self.tensors])

    @functools.cached_property
    def expected(self):
        return self.eager()


def samples_of(op, dtype):
    """In a seeded order, so that the first few are a fair choice."""
    torch.manual_seed(0)
    samples = [Sample(op, number, each) for number, each in enumerate(op.sample_inputs("cpu", dtype))]
    random.Random(0).shuffle(samples)
    return samples


class _Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, *tensors):
        given = iter(tensors)
        return [sample([next(given) for _ in sample.tensors]) for sample in self.samples]


def run_samples(samples, target):
    """Each sample's outcome and its reason: passed, refused, wrong, error, not exported or not run."""
    outcomes = {sample: ["not run", reason] for sample in samples if (reason := _unusable(sample))}
    _run([sample for sample in samples if sample not in outcomes], target, outcomes)
    return outcomes


def _unusable(sample):
    try:
        first = sample.expected
    except Exception as error:
        return f"eager raises {type(error).__name__}"
    with SeededDraws(0) as drawing, contextlib.suppress(Exception):
        sample.eager()
    if not first or any(each.layout != torch.strided for each in first + sample.tensors):
        return "it has no dense result"
    return "it is random" if drawing.draws else None


@contextlib.contextmanager
def _quiet():
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _run(samples, target, outcomes):
    """Splits a batch that fails, so that one sample hides no other."""
    if not samples:
        return
    inputs = [tensor.clone() for sample in samples for tensor in sample.tensors] + [torch.zeros(1)]
    try:
        with _quiet():
            captured = capture(_Batch(samples), inputs)
        with compiled(captured, target) as library:
            found = iter(library(*inputs))
    except Exception as error:
        names = list(dict.fromkeys(sample.op.full_name for sample in samples))
        parts = [[sample for sample in samples if sample.op.full_name == name] for name in names]
        if len(samples) == 1:
            outcomes[samples[0]] = _failure(error, samples, inputs)
        for part in () if len(samples) == 1 else parts if len(parts) > 1 else [[sample] for sample in samples]:
            _run(part, target, outcomes)
        return
    for sample in samples:
        fault = _fault(sample, [next(found) for _ in sample.expected])
        outcomes[sample] = ["wrong", fault] if fault else ["passed", ""]


def _exported_graph_runs(samples, inputs):
    try:
        with _quiet():
            torch.export.export(_Batch(samples), tuple(inputs)).module()(*inputs)
    except Exception:
        return False
    return True


def _failure(error, samples, inputs):
    text, trace, files = str(error).strip(), error.__traceback__, []
    while trace:
        files.append(trace.tb_frame.f_code.co_filename)
        trace = trace.tb_next
    if not any("/buildtool/" in file for file in files):
        return ["not exported", type(error).__name__]
    if isinstance(error, CompileError) and "with random results" in text:
        return ["not run", "it is random"]
    if isinstance(error, CompileError) and (refusal := re.search(r"(the operator|forward) .*is not supported.*", text)):
        return ["refused", refusal[0]]
    if not _exported_graph_runs(samples, inputs):
        return ["not exported", "the exported graph fails in PyTorch too"]
    return ["error", f"{type(error).__name__} in {files[-1].rpartition('/')[2]}: {text[:600]}"]


def _difference(found, expected):
    rtol, atol = _TOLERANCES.get(expected.dtype, (0, 0))
    try:
        torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def _fault(sample, found):
    for number, (mine, theirs) in enumerate(zip(found, sample.expected, strict=True)):
        if (difference := _difference(mine, theirs)) and not _as_accurate(sample, number, mine, theirs):
            return f"output {number}: {difference}"
    return None


def _as_accurate(sample, number, mine, theirs):
    """Where rounding parts two results, the gate's rule decides: at most three times eager's own error."""
    if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype) or not theirs.is_floating_point():
        return False
    try:
        exact = sample.eager(widened=True)[number].double()
    except RuntimeError:
        return False
    finite = theirs.isfinite() & exact.isfinite()
    if _difference(mine[~finite], theirs[~finite]) and _difference(mine[~finite], exact[~finite].to(mine.dtype)):
        return False
    my_error, their_error = ((each.double() - exact)[finite].norm() for each in (mine, theirs))
    return bool(my_error <= 3 * their_error)
