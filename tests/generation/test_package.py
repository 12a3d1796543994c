"""A recipe with `generate`, through the commands and the C API."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import buildtool
from buildtool import archive
from buildtool.package import manifest
from buildtool.recipe import read_recipes
from generation.models import logits, small

ROOT = Path(__file__).parents[2]
FORWARD = {"input_ids": {"dtype": "int64", "shape": [1, 3], "range": [0, 98]}}


def test_the_shipped_recipe_with_a_forward_entry(project):
    eager = small("qwen3", num_hidden_layers=1, tie_word_embeddings=True)
    eager.generation_config.repetition_penalty = 1.1
    eager.save_pretrained("checkpoint")
    shipped = {"extends": str(ROOT / "recipes/chat.yaml"), "model": {"huggingface": "checkpoint"}}
    project.fields = shipped | {"generate": {"max_length": 24, "max_sequences": 2}, "autotune": "off"}
    project.set(inputs=FORWARD, outputs=["logits"], precision="fp32")
    built = project.cli("build", "recipe.yaml", "--json")
    assert "does not apply repetition_penalty" in built.err
    package = Path(json.loads(built.out)["packages"][0]["path"]).resolve()

    fields, model = manifest.read(package), buildtool.load(package)
    assert fields["accuracy"]["verified"]
    assert [each["entry"] for each in fields["accuracy"]["outputs"]] == ["forward", "generate"]
    assert (list(model.entries), model.dims) == (["forward"], {})
    np.testing.assert_allclose(model(input_ids=np.array([[4, 5, 6]]))["logits"][0], logits(eager, [4, 5, 6]), atol=1e-4)
    stored = archive.read(package / "chat.weights.safetensors")
    assert sum(stored[name].nbytes for name in stored) < 1.15 * 4 * eager.num_parameters()

    assert "the error of generate: logits" in project.cli("verify", package).out
    assert "up to 24 tokens in a sequence" in project.cli("inspect", package).out
    assert project.cli("report", package, "--seconds", "0.01").status == 0
    timed = json.loads(
        project.cli("bench", package, "--seconds", "0.01", "--dim", "sequences=2", "--profile", "--json").out
    )
    assert timed["tokens_per_second"] > 0 < timed["seconds_to_first_token"]
    assert any(kernel["name"].startswith("paged_attention") for kernel in timed["kernels"])
    assert "max_length of 24" in project.cli("bench", package, "--dim", "prompt=24").err

    program = [ROOT / "examples/generate/complete.c", f"-I{package}/include", f"-L{package}", "-lchat"]
    subprocess.run(["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", *program, "-o", "complete"], check=True)
    command = ["env", f"LD_LIBRARY_PATH={package}", "./complete", package / "chat.weights.safetensors", "4", "5"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    expected = [*model.generate([[4, 5]], 12), *model.generate([[4, 5]] * 2, 12, temperature=0.8, seed=[1, 2])]
    assert [list(map(int, line.split())) for line in printed.splitlines()] == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": None}, r"dims: this is for forward\(\), which needs 'inputs'"),
        ({"model": {"timm": "resnet18"}}, "generate: this needs a transformers model"),
        ({"gradients": {"loss": "y"}}, "gradients: this cannot go with 'generate'"),
        ({"dims": {"batch": {"max": 2}, "step_tokens": {"max": 2}}}, "'generate' uses this name"),
        ({"generate": {"max_length": 1}}, "generate.max_length"),
        ({}, "Net is not supported, because it is not a generating class of transformers"),
    ],
)
def test_a_recipe_that_cannot_generate_says_why(project, fields, message):
    project.set(**{"generate": {}} | fields)
    with pytest.raises(buildtool.Error, match=message):
        project.build()


def test_another_package_says_that_it_does_not_generate(project):
    with pytest.raises(buildtool.Error, match="tiny does not generate text"):
        project.load().generate([[1]])
    with pytest.raises(buildtool.Error, match="cache_tokens is for packages that generate text"):
        buildtool.load(project.package(), cache_tokens=64)


@pytest.mark.parametrize(("family", "warning"), [("llama", ""), ("bert", "only forward()")])
def test_init_writes_generate_beside_forward_where_it_can(project, family, warning):
    small(family).save_pretrained("chat")
    started = project.cli("init", "chat")
    assert started.status == 0 and warning in started.err
    export = read_recipes(["chat.yaml"])[0].export
    assert [entry.name for entry in export.entries] == ["forward"]
    assert bool(export.generate) != bool(warning)
