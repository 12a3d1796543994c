"""A model gets the weights of its checkpoint, all of them and no others, or the build says why not."""

import argparse
import json
import pathlib
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import buildtool
from buildtool.compiler.frontend.loading import weights
from buildtool.compiler.frontend.loading.sources import load_model
from buildtool.recipe import read_recipes

CLASSIFIER = "AutoModelForSequenceClassification"
LORA = {"bert.encoder.layer.0.attention.self.query.lora_A.weight": torch.ones(2, 16)}


def bert(seed=1, layers=2, kind="BertForSequenceClassification"):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(seed)
    model = getattr(transformers, kind)(transformers.BertConfig(vocab_size=50, max_position_embeddings=16, **sizes))
    weights.perturb(model, seed)
    return model


def net(seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({"first": nn.Linear(4, 8), "second": nn.Linear(8, 3)})


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def assert_same(model, state):
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


@pytest.fixture
def load(project):
    """Loads the model that a recipe's fields name, in this process. `load.warnings` has what it said."""

    def load(**model):
        project.set(model=model)
        (recipe,) = read_recipes([project.recipe])
        load.warnings = []
        return load_model(recipe.export.source, None, None, load.warnings.append)

    return load


def save(folder, model, state=None, **config):
    model.save_pretrained(folder)
    if state is not None:
        save_file(state, f"{folder}/model.safetensors", {"format": "pt"})
    file = pathlib.Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


@pytest.fixture
def into_net(tmp_path):
    def into_net(content, model=None):
        torch.save(content, tmp_path / "last.pth.tar")
        model, into_net.warnings = model or net(0), []
        weights.load_checkpoint(model, tmp_path / "last.pth.tar", into_net.warnings.append)
        return model

    return into_net


SAVED, OTHER = net(1).state_dict(), net(2).state_dict()
CLUTTER = {
    "best": np.float64(0.5),
    "steps": np.int64(3),
    "history": np.arange(3.0),
    "args": argparse.Namespace(rate=np.float32(0.1), folder=pathlib.Path("runs")),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1, "params": [0]}]},
}


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        *((under(prefix, SAVED), "") for prefix in ("module.", "_orig_mod.", "model.", "model._orig_mod.module.")),
        ({name.replace("first.", "first._orig_mod."): value for name, value in SAVED.items()}, ""),
        ({name.replace("second.", "second.module."): value for name, value in SAVED.items()}, ""),
        ({"state_dict": under("module.", SAVED)} | CLUTTER, ""),
        ({"net": SAVED, "loss": torch.tensor(0.5), "rng": torch.get_rng_state()} | CLUTTER, ""),
        (SAVED | {"epoch": 3}, ""),
        ({"state_dict": under("model.", SAVED) | under("alias.", SAVED)}, ""),
        ({"state_dict": under("model.", SAVED) | {"loss.weight": torch.ones(3)}}, "not built: loss.weight"),
        ({"model": SAVED, "model_ema": OTHER}, "also holds averaged weights, 'model_ema'"),
    ],
)
def test_checkpoints_load_as_people_save_them(into_net, content, warning):
    assert_same(into_net(content), SAVED)
    assert [warning in text for text in into_net.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (under("model.", SAVED) | under("model_ema.module.", OTHER), "both 'model.*' and 'model_ema.*' fit"),
        (under("model.", SAVED) | under("module.", OTHER), "ambiguous"),
        (SAVED | under("_orig_mod.", OTHER), "ambiguous"),
        ({"student": SAVED, "teacher": OTHER}, "several state dicts (student, teacher)"),
        (under("net.", SAVED), "Its keys begin with 'net.'"),
        (under("module.", SAVED | {"third.weight": torch.ones(3)}), "the model has no third.weight"),
        (under("model.", SAVED) | {"first.lora_A": torch.ones(3)}, "an adapter's weights"),
        (SAVED | {"first.weight_scale": torch.ones(8)}, "is quantised"),
        (SAVED | {"first.bias": np.ones(8)}, "first.bias must hold only tensors"),
        ({"model": nn.Linear(1, 1)}, "holds a torch.nn.modules.linear.Linear"),
    ],
)
def test_doubtful_checkpoints_are_refused(into_net, content, message):
    with pytest.raises(buildtool.Error) as caught:
        into_net(content)
    assert message in str(caught.value)


@pytest.mark.parametrize("name", ["model", "module"])
def test_a_models_own_names_are_no_prefix(into_net, name):
    for prefix in ("", "model.", "module."):
        loaded = into_net(under(f"{prefix}{name}.", SAVED), nn.ModuleDict({name: net(0)}))
        assert_same(loaded[name], SAVED)


def test_tied_weights_must_agree(into_net):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    assert into_net({"0.weight": torch.ones(2, 2)}, model)[1].weight.sum() == 4
    with pytest.raises(buildtool.Error, match="the model ties them"):
        into_net({"0.weight": torch.ones(2, 2), "1.weight": torch.zeros(2, 2)}, model)


def test_an_index_decides_which_shard_holds_a_tensor(project):
    save_file(SAVED, "a.safetensors")
    save_file({"first.bias": SAVED["first.bias"], "second.bias": OTHER["second.bias"]}, "b.safetensors")
    owners = dict.fromkeys(SAVED, "a.safetensors") | {"first.bias": "b.safetensors"}
    model = net(0)
    weights.load_checkpoint(model, project.write("index.json", json.dumps({"weight_map": owners})), pytest.fail)
    assert_same(model, SAVED)
    index = project.write("index.json", json.dumps({"weight_map": owners | {"first.weight": "b.safetensors"}}))
    with pytest.raises(buildtool.Error, match=r"first\.weight is in b\.safetensors, but it is not"):
        weights.load_checkpoint(model, index, pytest.fail)


def test_nan_is_refused_only_in_weights_that_are_built(project):
    parts = "self.used, self.spare = nn.Linear(4, 3), nn.Linear(4, 3); "
    marker = "self.register_buffer('marks', torch.tensor([1, torch.nan, -torch.inf]))"
    project.forward("x", "return self.used(x) + self.marks.nan_to_num(0, 0, 0)", parts + marker)
    state = project.eager().state_dict()
    state["spare.weight"][0, 0] = torch.nan
    torch.save(state, "last.pth.tar")
    assert project.build("model.weights=last.pth.tar", until="export").ok
    state["used.bias"][1] = torch.nan
    torch.save(state, "last.pth.tar")
    with pytest.raises(buildtool.Error, match=r"weights hold NaN, in used\.bias;"):
        project.build("model.weights=last.pth.tar", until="export")


@pytest.mark.parametrize("spelling", [{"subfolder": "tuned"}, {"args": {"subfolder": "tuned"}}])
def test_a_subfolder_gives_its_own_weights(load, spelling):
    save("repo/tuned", tuned := bert(2, layers=1))
    assert_same(load(huggingface="repo", **{"class": CLASSIFIER}, **spelling), tuned.state_dict())
    save("repo", bert(1, layers=1))
    assert_same(load(huggingface="repo", **{"class": CLASSIFIER}, **spelling), tuned.state_dict())


def test_keywords_of_from_pretrained_are_followed_or_refused(load):
    save("bert", bert(1))
    (averaged := bert(2)).save_pretrained("bert", variant="ema")
    model = {"huggingface": "bert", "class": CLASSIFIER}
    assert_same(load(**model, args={"variant": "ema", "local_files_only": True}), averaged.state_dict())
    load(**model, args={"dtype": "bfloat16"})
    assert "model.args.dtype has no effect" in load.warnings[0]
    for fields, message in [
        ({"args": {"revision": "v2"}}, "write this as model.revision"),
        ({"args": {"gguf_file": "a.gguf"}}, "cannot read GGUF"),
        ({"args": {"num_labels": 5}}, r"size mismatch: classifier.bias is \[2\], not \[5\]"),
        ({"subfolder": "a", "args": {"subfolder": "b"}}, "names another folder"),
        ({"subfolder": "../bert"}, "a path inside"),
        ({"subfolder": "absent"}, "there is no file bert/absent/config.json"),
    ]:
        with pytest.raises(buildtool.Error, match=message):
            load(**model, **fields)


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "model.{}".format,
        lambda name: name.replace("layer.1.", "layer.1._orig_mod."),
        lambda name: name.replace("classifier.", "classifier._orig_mod."),
    ],
)
def test_transformers_models_load_through_wrappers(load, rename, as_file):
    state = bert().state_dict()
    save("bert", bert(), {rename(name): value for name, value in state.items()})
    file = {"weights": "bert/model.safetensors"} if as_file else {}
    assert_same(load(huggingface="bert", **{"class": CLASSIFIER}, **file), state)
    assert load.warnings == []


def test_wrapped_shards_load(load):
    model = bert()
    model.save_pretrained("bert", state_dict=under("_orig_mod.", model.state_dict()), max_shard_size="8KB")
    assert len(list(pathlib.Path("bert").glob("*.safetensors"))) > 1
    assert_same(load(huggingface="bert"), model.bert.state_dict())


@pytest.mark.parametrize("kind", ["AutoModel", CLASSIFIER])
@pytest.mark.parametrize("file", [{}, {"weights": "bert/model.safetensors"}])
@pytest.mark.parametrize(
    ("extra", "config", "args", "message"),
    [
        ({}, {"num_hidden_layers": 1}, {}, "the model has no .*encoder.layer.1"),
        ({}, {"num_hidden_layers": 1}, {"type_vocab_size": 2, "pad_token_id": 1}, "the model has no .*encoder.layer.1"),
        ({}, {"num_hidden_layers": 3}, {}, "it lacks .*encoder.layer.2"),
        (LORA, {}, {"num_hidden_layers": 1}, "an adapter's weights"),
        (under("base_model.model.", LORA), {}, {}, "an adapter's weights"),
        ({"bert.pooler.dense.weight_scale": torch.ones(1)}, {}, {}, "is quantised"),
        *(
            (
                {"bert.pooler.dense.scales": torch.ones(1)},
                {"quantization_config": settings},
                {},
                f"quantised with {name}",
            )
            for name, settings in [
                *((name, {"quant_method": name}) for name in ("hqq", "unheard-of")),
                ("bitsandbytes", {"load_in_4bit": True}),
            ]
        ),
    ],
)
def test_weights_that_would_be_lost_or_random_are_refused(load, kind, file, extra, config, args, message):
    save("bert", bert(), bert().state_dict() | extra, **config)
    with pytest.raises(buildtool.Error, match=message):
        load(huggingface="bert", args=args, **{"class": kind}, **file)


def test_dropped_heads_cut_layers_and_old_buffers_are_legal(load):
    whole = bert(layers=3)
    state = whole.state_dict() | {"bert.embeddings.position_ids": torch.arange(16)[None]}
    for in_config in (3, 2):
        save("bert", whole, state, num_hidden_layers=in_config)
        for layers in (2, 1):
            cut = load(huggingface="bert", args={"num_hidden_layers": layers})
            assert len(cut.encoder.layer) == layers
            assert_same(cut, {name: whole.bert.state_dict()[name] for name in cut.state_dict()})
            assert load.warnings == []
    save("bert", whole)
    load(huggingface="bert", **{"class": "AutoModelForTokenClassification"}, args={"num_labels": 2})
    assert load.warnings == [], "its pooler is None"
    save("base", whole.bert)
    load(huggingface="base", **{"class": CLASSIFIER})
    assert "no weights for classifier.bias, classifier.weight" in load.warnings[0]
    save("bert", whole, under("bert.", whole.bert.state_dict()))
    with pytest.raises(buildtool.Error, match=r"it lacks classifier\.bias"):
        load(huggingface="bert", **{"class": CLASSIFIER})


TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
SPEECH = TEXT | {"conv_dim": [4] * 7, "tdnn_dim": [4] * 5, "xvector_output_dim": 4}


@pytest.mark.parametrize(
    ("saved_by", "config", "built", "new"),
    [
        ("BertForPreTraining", TEXT, "BertForMaskedLM", ""),
        ("RobertaForSequenceClassification", TEXT, "RobertaForTokenClassification", "classifier.weight"),
        ("T5ForConditionalGeneration", T5, "T5ForQuestionAnswering", "qa_outputs.weight"),
        ("T5ForConditionalGeneration", T5, "T5EncoderModel", ""),
        ("Wav2Vec2ForXVector", SPEECH, "Wav2Vec2Model", ""),
        ("TimmWrapperForImageClassification", {"architecture": "test_resnet"}, "TimmWrapperModel", ""),
    ],
)
def test_another_tasks_checkpoint_gives_its_body(load, saved_by, config, built, new):
    import transformers

    kind = getattr(transformers, saved_by)
    (saved := kind(kind.config_class(**config))).save_pretrained("saved")
    body = load(huggingface="saved", **{"class": built}).base_model.state_dict()
    whole = saved.base_model.state_dict()
    shared = body.keys() & whole.keys()
    assert len(shared) >= len(body) - 2
    torch.testing.assert_close({name: body[name] for name in shared}, {name: whole[name] for name in shared})
    assert [new in text for text in load.warnings] == [True] * bool(new)


def test_a_quantised_config_may_take_other_weights(load):
    save("bert", model := bert(), quantization_config={"quant_method": "gptq"})
    assert_same(load(huggingface="bert", weights="bert/model.safetensors"), model.bert.state_dict())
    assert len(load(huggingface="bert", weights="random").encoder.layer) == 2


def test_an_adapter_is_never_ignored(load, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    project.write("bert/adapter_config.json", "{}")
    save_file(LORA, "bert/adapter_model.safetensors")
    for _ in ("alone", "beside its model"):
        with pytest.raises(buildtool.Error, match="a peft adapter"):
            load(huggingface="bert")
        save("bert", bert())


def test_a_timm_folder_is_checked_though_timm_is_lenient(load, project):
    import timm

    eager = timm.create_model("test_resnet", num_classes=5)
    timm.models._hub.save_for_hf(eager, "models/net", safe_serialization=True)
    assert project.cli("init", "local-dir:models/net", "-o", "recipes/net.yaml").status == 0
    assert "timm: local-dir:../models/net\n" in pathlib.Path("recipes/net.yaml").read_text()
    assert_same(load(timm="local-dir:models/net"), eager.state_dict())
    assert load(timm="local-dir:models/net", args={"num_classes": 0}) and load.warnings == []
    assert load(timm="test_resnet", args={"num_classes": 0}, weights="models/net/model.safetensors")
    assert load(timm="local-dir:models/net", args={"features_only": True}) and load.warnings == []
    load(timm="local-dir:models/net", args={"num_classes": 7})
    assert "no weights for fc.weight, fc.bias" in load.warnings[0]
    state = load_file("models/net/model.safetensors") | {"layer1.7.conv1.weight": torch.ones(1)}
    save_file(state, "models/net/model.safetensors")
    with pytest.raises(buildtool.Error, match=r"the model has no layer1\.7"):
        load(timm="local-dir:models/net", args={"num_classes": 0})
    with pytest.raises(buildtool.Error, match=r"there is no file absent/config\.json"):
        load(timm="local-dir:absent")
