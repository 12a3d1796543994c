"""Fused, unfused and eager agree on random graphs. RANDOM_GRAPHS=100:400 picks other seeds."""

import os

import pytest
import torch
from compiler.harness import assert_matches, capture, compiled, eager

from buildtool.compiler.options import OPTIONAL_PASSES
from operators.random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:4").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_unfused_and_eager_agree(seed):
    model = RandomGraph(seed)
    print(model.shapes, *model.steps, model.returned, sep="\n")
    try:
        captured, trials = capture(model, model.examples, model.dynamic, model.dims), model.trials()
    except torch._dynamo.exc.UserError:
        pytest.skip("torch.export cannot give this model one graph for every size")
    builds = [("cpu", ()), ("cpu", OPTIONAL_PASSES), *[("sm_90", ())] * (seed % 4 == 0)]
    for target, disabled in builds:
        with compiled(captured, target, disabled=disabled) as library:
            for inputs in trials:
                assert_matches(library(*inputs), eager(model, *inputs))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_gpu_agrees_at_static_sizes(seed):
    """Some of its fusions apply only there."""
    model = RandomGraph(seed)
    print(model.shapes, *model.steps, model.returned, sep="\n")
    inputs = model.inputs({"a": 1 + seed % 4, "b": 7})
    with compiled(capture(model, inputs), "sm_90") as library:
        assert_matches(library(*inputs), eager(model, *inputs))
