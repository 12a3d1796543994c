"""Real code objects, launched through a stand-in for HIP that holds each launch to their metadata."""

import json

import pytest
import torch
from compiler import test_passes
from compiler.harness import assert_as_good_as_eager, compiled
from safetensors import safe_open

from buildtool import Error, load

SMALL = {"tables": 2, "rows": 50, "embedding": 16, "dense": 8, "wide": 128}


@pytest.mark.parametrize(("target", "precision"), [("gfx90a", "fp16"), ("gfx942", "bf16")])
def test_a_transformer_runs_and_reports_a_bad_index(target, precision):
    model, graph = test_passes.captured(1)
    with compiled(graph, target, precision, points=[{"batch": 1, "seq": 16}]) as library:
        ids, mask = test_passes.tokens(3, 21)
        with pytest.raises(Error, match="out of range"):
            library(ids + 50, mask)
        assert_as_good_as_eager(library(ids, mask), model, (ids, mask), precision)


def test_the_ranking_recipe_builds_for_both_makers(shipped):
    project = shipped(
        "ranking",
        model={"args": SMALL},
        inputs={"dense": {"shape": ["batch", 8]}, "sparse": {"shape": ["batch", 2, 8], "range": [0, 49]}},
        dims={"batch": {"max": 64, "tune": [32]}},
        precision={"overrides": [{"type": "Linear", "min_in": 96, "min_out": 96, "use": "fp8"}]},
    )
    amd, nvidia = (package.path for package in project.build().packages)
    manifests = [json.loads((package / "manifest.json").read_text()) for package in (amd, nvidia)]
    assert "has not run on" in manifests[0]["caution"] and "caution" not in manifests[1]
    assert [each["accuracy"]["verified"] for each in manifests] == [False, torch.cuda.is_available()]
    with safe_open(amd / "ranking.weights.safetensors", "pt") as archive:
        assert archive.get_tensor("top.3.weight").shape == (128, 128)
    with pytest.raises(Error, match=r"HIP|ROCm|AMD"):
        load(amd)
