"""A seeded slice of the sweep in benchmarks/operators."""

import random

import pytest
import torch

from operators.samples import left_out_because, operators, run_samples, samples_of


@pytest.mark.parametrize(
    ("target", "dtype", "count"),
    [("cpu", torch.float32, 40), ("cpu", torch.int64, 10), ("cpu", torch.bfloat16, 10), ("sm_90", torch.float32, 8)],
)
def test_no_sample_is_wrong_and_most_pass(target, dtype, count):
    chosen = random.Random(count).sample([op for op in operators(dtype) if not left_out_because(op)], count)
    outcomes = run_samples([sample for op in chosen for sample in samples_of(op, dtype)[:1]], target)
    kinds = [kind for kind, _ in outcomes.values()]
    assert {s.op.full_name: reason for s, (kind, reason) in outcomes.items() if kind in ("wrong", "error")} == {}
    assert kinds.count("passed") >= 0.75 * count
