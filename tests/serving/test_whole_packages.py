"""Assets, adapters, and the commits of models that the user's own Python loads."""

import json
import shutil
import tarfile
import zipfile

import numpy as np
import peft
import pytest
import torch
import transformers
from support.project import tasks_that_ran

import buildtool
from buildtool.compiler.frontend.loading.assets import gather_assets
from buildtool.compiler.frontend.loading.locations import Commits
from buildtool.compiler.frontend.loading.sources import load_model
from buildtool.package import manifest
from buildtool.recipe import read_recipes
from buildtool.text.tokenizer import Tokenizer
from serving import models

IDS = torch.tensor([[1, 7, 250, 31, 9]])


def source_of(project, **model):
    project.set(model=model)
    return read_recipes([project.recipe])[0].export.source


def test_own_files_are_in_every_form_and_in_the_lock(project):
    project.write("labels.txt", "cat\ndog\n")
    project.write("extra/déjà vu/notes.json", "{}")
    project.set(package={"files": ["labels.txt", "extra"], "formats": ["dir", "tar", "wheel"]})
    (package,) = project.build(write_lock=True).packages
    with tarfile.open(package.files[0]) as tar, zipfile.ZipFile(package.files[1]) as wheel:
        for names in (tar.getnames(), wheel.namelist()):
            assert [x.partition("/assets/")[2] for x in names if "/assets/" in x] == [
                "extra/déjà vu/notes.json",
                "labels.txt",
            ]
    project.edit("labels.txt", "cat", "cow")
    assert (package.path / "assets/labels.txt").read_text() == "cat\ndog\n"
    with pytest.raises(buildtool.Error, match=r"assets/labels\.txt changed"):
        project.build(locked=True)
    shutil.copytree(package.path, "old")
    assert tasks_that_ran(project.build()) - {"autotune"} == {"publish"}
    assert "assets/labels.txt changed" in project.cli("diff", "old", package.path).out
    assert project.cli("verify", package.path).status == 0
    project.write("extra/labels.txt", "")
    project.set(package={"files": ["labels.txt", "extra/labels.txt", "lables.txt"]})
    mistakes = project.cli("validate", "recipe.yaml").err
    assert "also ships as assets/labels.txt" in mistakes and "did you mean 'labels.txt'" in mistakes


def test_a_tokenizer_without_its_json_and_labels_from_the_recipe(project):
    transformers.BertConfig(id2label={0: "old", 1: "older"}).save_pretrained("bert")
    project.write("bert/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\n##s\n")
    files, licence = gather_assets(
        source_of(project, huggingface="bert", args={"num_labels": 3}), Commits(), pytest.fail
    )
    for name, content in files.items():
        project.write(f"assets/{name}", content.decode())
    assert Tokenizer(project.folder / "assets").encode(["Hellos you"])[0].ids == [2, 5, 6, 1, 3]
    assert licence is None and "id2label" not in json.loads(files["config.json"])


def adapted(base, folder, seed, **settings):
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **settings)).eval()
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model(input_ids=IDS).logits.detach()


def test_a_retrained_adapter_changes_only_the_weights(project):
    models.bert(project.folder / "base")

    def train(seed):
        base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=5)
        return adapted(base, "tuned", seed, task_type="SEQ_CLS")

    first, inputs = train(1), {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}
    assert project.cli("init", "tuned", "-o", "recipes/tuned.yaml").status == 0
    project.recipe = project.folder / "recipes/tuned.yaml"
    model = buildtool.load(path := project.package("autotune=off"))
    np.testing.assert_allclose(model(**inputs)["logits"], first, rtol=1e-4, atol=1e-5)
    second = train(2)
    assert tasks_that_ran(project.build("autotune=off")).isdisjoint({"lower", "autotune", "link"})
    model.update_weights(path / "tuned.weights.safetensors")
    np.testing.assert_allclose(model(**inputs)["logits"], second, rtol=1e-4, atol=1e-5)
    assert "tokenizer.json" in manifest.read(path)["assets"]


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_of_a_tied_layer_and_those_that_do_not_fit(project):
    base = models.chat_model(project.folder / "base", tie_word_embeddings=True)
    wanted = adapted(base, "tuned", 0, target_modules=["embed_tokens", "q_proj"], use_dora=False)

    def loaded(**fields):
        fields = {"huggingface": "base", "class": "AutoModelForCausalLM", "adapter": "tuned"} | fields
        return load_model(source_of(project, **fields), None, None, pytest.fail)

    torch.testing.assert_close(loaded()(IDS).logits, wanted, rtol=1e-4, atol=1e-5)
    with pytest.raises(buildtool.Error, match="does not fit the model: it lacks"):
        loaded(**{"class": "AutoModel"})
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(models.chat_model(project.folder / "base"), prompts).save_pretrained("tuned")
    with pytest.raises(buildtool.Error, match="learns a prompt"):
        loaded()


def test_the_commit_of_a_wrapped_hub_model_is_locked(project):
    def publish(commit, value):
        project.write("hub/models--team--scale/refs/main", commit)
        project.write(f"hub/models--team--scale/snapshots/{commit}/scale.txt", value)

    fetch = "__import__('huggingface_hub').hf_hub_download('team/scale', 'scale.txt', **OFFLINE)"
    project.forward("x", "return x * self.scale", f"self.scale = float(open({fetch}).read())")
    project.edit("model.py", "class Net", "OFFLINE = dict(cache_dir='hub', local_files_only=True)\nclass Net")
    publish("a" * 40, "2")
    assert manifest.read(project.package(write_lock=True))["source"]["hub_commits"] == {"team/scale": "a" * 40}
    publish("b" * 40, "3")
    with pytest.raises(buildtool.Error, match=f"team/scale is at b+ on the hub; load it with revision='{'a' * 40}'"):
        project.build(locked=True)
