"""Every kind of model source and calling convention, built and compared with eager."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import statuses

import buildtool
from buildtool.compiler.frontend.loading import hub, weights
from buildtool.package import manifest
from buildtool.reference import read_cases

TEXT = {
    "dims": {"batch": {"max": 2, "tune": [1]}, "seq": {"max": 16, "tune": [8]}},
    "inputs": {"input_ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 49]}},
    "outputs": ["logits"],
}


def tiny_bert():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(1)
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=16, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    weights.perturb(model)
    return model.requires_grad_(False)


def failure(project, *settings):
    with pytest.raises(buildtool.Error) as caught:
        project.build(*settings, until="export")
    return str(caught.value)


def test_init_on_a_huggingface_folder_builds_and_reads_half_weights_as_fp32(project):
    eager = tiny_bert().half()
    eager.save_pretrained(project.folder / "my bert")
    assert project.cli("init", "my bert", "-o", "recipes/bert.yaml").status == 0
    project.recipe = project.folder / "recipes/bert.yaml"
    ids, mask = torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    torch.testing.assert_close(project.load("autotune=off")(**inputs)["logits"], eager.float()(**inputs).logits)


def test_a_huggingface_config_with_a_checkpoint_or_random_weights(project):
    eager = tiny_bert()
    eager.config.save_pretrained(project.folder / "config")
    save_file(eager.state_dict(), project.folder / "tuned.safetensors")
    model = {"huggingface": "config", "class": "AutoModelForSequenceClassification"}
    project.set(model=model | {"weights": "tuned.safetensors"}, **TEXT)
    project.build(until="export")
    case = read_cases(next(project.folder.glob(".buildtool/*/export/reference.safetensors")))[1]
    expected = eager(torch.from_numpy(case.tensors()["input_ids"].array)).logits
    np.testing.assert_allclose(case.outputs["logits"].sample, expected.flatten(), rtol=1e-5, atol=1e-7)

    assert "it lacks bert.encoder.layer.1." in failure(project, "model.args.num_hidden_layers=2")
    assert "did you mean 'hidden_size'" in failure(project, "model.args.hiden_size=8")
    assert "did you mean 'AutoModelForCausalLM'" in failure(project, "model.class=AutoModelForCasualLM")
    assert project.build("model.weights=random", "model.args.num_hidden_layers=2", until="export").ok


def test_hub_code_runs_only_when_trusted(project):
    marker = project.folder / "ran"
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    project.write("remote/config.json", json.dumps(config))
    project.write("remote/custom.py", f"open({str(marker)!r}, 'w')")
    project.set(model={"huggingface": "remote", "weights": "random"}, **TEXT)
    assert "trust_remote_code" in failure(project)
    assert not marker.exists()


def test_a_hub_revision_is_resolved_once(project, monkeypatch):
    """The hub is offline, and its local cache holds one model."""
    repository = project.folder / "hub/models--team--bert"
    commits = ["a" * 40, "b" * 40]
    for commit in commits:
        tiny_bert().save_pretrained(repository / "snapshots" / commit)
    project.write("hub/models--team--bert/refs/main", commits[0])
    project.set(model={"huggingface": "team/bert", "class": "AutoModelForSequenceClassification"}, **TEXT)
    environment = os.environ | {"HF_HUB_CACHE": str(project.folder / "hub"), "HF_HUB_OFFLINE": "1"}

    def commit_after_building(*options):
        project.start("build", "recipe.yaml", "--until", "export", *options, env=environment).communicate()
        return next(project.folder.glob(".buildtool/*/revision/commit")).read_text()

    assert commit_after_building() == commits[0]
    assert list(project.folder.glob(".buildtool/*/export/graph.json"))
    project.write("hub/models--team--bert/refs/main", commits[1])
    assert commit_after_building() == commits[0]
    process = project.start("build", "recipe.yaml", "--set", "model.huggingface=team/other", env=environment)
    assert "cannot get 'team/other' from the Hugging Face hub" in process.communicate()[1]
    assert process.returncode == 1


def test_init_on_a_timm_name_builds(project):
    assert project.cli("init", "test_resnet.r160_in1k").out == "test_resnet-r160_in1k.yaml\n"
    project.recipe = project.folder / "test_resnet-r160_in1k.yaml"
    small = ("model.weights=random", "inputs.x.shape=[batch, 3, 32, 32]", "model.args.num_classes=7", "autotune=off")
    import timm

    torch.manual_seed(0)
    eager = timm.create_model("test_resnet", num_classes=7).eval().requires_grad_(False)
    weights.perturb(eager)
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(project.load(*small)(x)["logits"], eager(x))
    assert "did you mean 'resnet50'" in failure(project, "model.timm=resnet5O", "model.weights=random")


def test_init_on_a_python_file_builds(project):
    assert project.cli("init", "model.py", "--name", "guessed").out == "guessed.yaml\n"
    assert project.cli("init", "model.py", "--name", "guessed").status == 2, "it never overwrites"
    project.recipe = project.folder / "guessed.yaml"
    x = torch.randn(3, 4)
    torch.testing.assert_close(project.load("autotune=off")(x)["output_0"], project.eager()(x))


def test_a_pt2_file_supplies_its_own_inputs_and_dims(project):
    batch = torch.export.Dim("batch", min=1, max=6)
    program = torch.export.export(project.eager(), (torch.ones(2, 4),), dynamic_shapes=({0: batch},))
    torch.export.save(program, project.folder / "net.pt2")
    project.set(model={"exported": "net.pt2"}, dims=None, inputs=None)
    model = project.load()
    assert [(dim.name, dim.min, dim.max) for dim in model.dims.values()] == [("x_0", 1, 6)]
    project.assert_matches_eager(model, batch=1)
    assert manifest.read(project.package("precision=bf16"))["accuracy"]["outputs"][0]["eager_error"] > 1e-4

    unbounded = torch.export.export(project.eager(), (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(unbounded, project.folder / "net.pt2")
    assert "add `dims: {x_0: {max: ...}}`" in failure(project)
    assert project.build("dims.x_0.max=3", until="export").ok


def test_a_module_name_with_arguments_and_sharded_or_pickled_weights(project):
    project.write("nets/__init__.py", "")
    project.write("nets/tiny.py", "from model import Net\ndef make(width): return Net(width)")
    eager = project.eager(width=5)
    weights.perturb(eager, seed=3)
    state = eager.state_dict()
    for name, value in state.items():
        save_file({name: value}, project.folder / f"{name}.safetensors")
    project.write("all.index.json", json.dumps({"weight_map": {name: f"{name}.safetensors" for name in state}}))
    project.set(model={"python": "nets.tiny:make", "args": {"width": 5}, "weights": "all.index.json"})
    project.assert_matches_eager(project.load(), eager)

    torch.save({"state_dict": state, "epoch": 3}, project.folder / "last.pt")
    assert statuses(project.build("model.weights=last.pt"))["constant-fold"] == "up-to-date"
    assert "size mismatch for first.weight" in failure(project, "model.args.width=6")


def test_a_checkpoint_is_never_unpickled_freely(project):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(project.folder / "ran"),)

    torch.save({"weight": Payload()}, project.folder / "bad.pt")
    assert "could run code" in failure(project, "model.weights=bad.pt")
    assert not (project.folder / "ran").exists()


def test_dotted_constant_and_derived_inputs(project):
    project.forward(
        "pair, batch, mode",
        "assert mode == {'scale': 3}\nreturn {'sum': pair[0][1:] + pair[1], 'deep': [batch['ids'] * mode['scale']]}",
    )
    floats = {"dtype": "float32", "shape": ["n"]}
    inputs = {
        "pair.0": floats | {"shape": ["n+1"]},
        "pair.1": floats,
        "mode": {"value": {"scale": 3}},
        "batch.ids": {"dtype": "int32", "shape": ["2*n"]},
    }
    project.set(dims={"n": {"max": 18, "multiple_of": 4}}, inputs=inputs, outputs=None)
    outputs = project.load()(torch.arange(5.0), torch.ones(4), torch.arange(8, dtype=torch.int32))
    assert {name: value.tolist() for name, value in outputs.items()} == {
        "sum": [2, 3, 4, 5],
        "deep.0": list(range(0, 24, 3)),
    }


def test_entries_share_state(project):
    project.forward(
        "x",
        "self.total.add_(x.sum(0))\nreturn self.total * 1",
        "self.register_buffer('total', torch.zeros(4)); self.peek = lambda x: self.total + x",
    )
    inputs = project.fields["inputs"]
    project.set(
        inputs=None, outputs=None, entries={"add": {"method": "forward", "inputs": inputs}, "peek": {"inputs": inputs}}
    )
    package = project.package()
    assert any(case.continues for case in read_cases(package / "reference.safetensors"))
    model = buildtool.load(package)
    model.entries["add"](torch.ones(3, 4))
    assert model.entries["peek"](torch.ones(1, 4))["output_0"].tolist() == [[4.0] * 4]


def test_names_from_the_model_stay_text(project):
    name = "é \"*/ \\ %s ??/ \n#error'; ../x"
    project.forward(
        "x",
        f"return {{{name!r}: self.parts[{name.replace('.', '')!r}](x)}}",
        f"self.parts = nn.ModuleDict({{{name.replace('.', '')!r}: nn.Linear(4, 3)}})",
    )
    project.set(outputs=None)
    x = torch.ones(2, 4)
    torch.testing.assert_close(project.load()(x), project.eager()(x))
    assert project.build("target=sm_90").ok


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(buildtool.Error, match="install buildtool with its 'timm' extra"):
        hub.require_timm_model("resnet50")


def test_samples_join_the_reference_cases(project):
    x = np.full((7, 4), 50, np.float32)
    np.savez(project.folder / "real.npz", x=x)
    project.set(samples=["real.npz"])
    (case,) = [c for c in read_cases(project.package() / "reference.safetensors") if c.sizes == {"batch": 7}]
    np.testing.assert_allclose(case.outputs["y"].sample, project.eager()(torch.from_numpy(x)).flatten(), rtol=1e-5)
    for arrays, message in [
        ({"x": x.astype(np.float64)}, "'x' is float64"),
        ({"x": np.zeros((9, 4), np.float32)}, "batch=9 is outside 'dims'"),
        ({"y": x}, "holds y; it should hold x"),
    ]:
        np.savez(project.folder / "real.npz", **arrays)
        assert message in failure(project)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x.nonsense()", "AttributeError"),
        ("return x if x.sum() > 0 else -x", "torch.where"),
        ("return torch.special.airy_ai(x)", "is not supported"),
        ("return (x", "SyntaxError"),
    ],
)
def test_a_models_fault_is_reported_with_its_line(project, body, message):
    project.forward("x", body)
    run = project.cli("build", "recipe.yaml")
    assert run.status == 1
    assert "model.py:11" in run.err
    assert message in run.err
    assert "Traceback" not in run.err
