"""A large checkpoint is mapped, and neither widened whole nor copied."""

import copy

import pytest
import torch
from generation.models import generating, small
from quantisation.test_came_quantised import loaded
from support.project import Project

from buildtool.compiler.frontend.loading import mapped
from buildtool.compiler.frontend.loading.lazy_weights import Halves, LazyWeight
from buildtool.compiler.precision import Precision
from buildtool.errors import CompileError


@pytest.mark.parametrize(
    ("family", "settings", "precision"),
    [
        ("llama", {"tie_word_embeddings": True}, Precision("bf16")),
        (
            "qwen3_moe",
            {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
            Precision(weights="int4"),
        ),
    ],
)
def test_a_mapped_model_is_the_widened_one(tmp_path, monkeypatch, family, settings, precision):
    saved = small(family, hidden_size=96, num_hidden_layers=1, **settings).bfloat16()
    saved.generation_config.eos_token_id = 7
    saved.save_pretrained(tmp_path / "hub", max_shard_size="40KB")
    widened, ids = loaded(tmp_path / "hub"), torch.arange(3, 20)[None]
    monkeypatch.setattr(mapped, "LARGE", 0)
    model = loaded(tmp_path / "hub")
    assert isinstance(model.lm_head.weight, LazyWeight) and model.generation_config.eos_token_id == 7
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "llama")
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, widened(ids).logits)
    generating(model, tmp_path, 64, precision=precision).assert_matches_eager()
    assert any(file.is_symlink() for file in tmp_path.glob("checkpoint-*"))


@torch.no_grad()
def test_a_lazy_weight_acts_as_its_values():
    values, x = torch.randn(3, 700, 900).bfloat16(), torch.randn(2, 5, 900)
    uses = (
        lambda w: torch.nn.functional.linear(x, w[1], w[2, :, 4]),
        lambda w: x[..., :700] @ w[2, :, 100:],
        lambda w: x @ w[:2].mT,
        lambda w: x @ w[0, ::3].T,
        lambda w: torch.cat(w.chunk(3, 2)).double().sum(1),
        lambda w: copy.deepcopy(w)[torch.tensor([2, 0])] + 1,
    )
    for use in uses:
        torch.testing.assert_close(use(LazyWeight.of(Halves(values))), use(values.float()), rtol=1e-4, atol=1e-4)
    with pytest.raises(CompileError, match="changes a parameter in place"):
        LazyWeight.of(Halves(values))[0].mul_(2)


def test_a_large_archive_is_linked_and_no_later_build_changes_it(tmp_path):
    project = Project(tmp_path)
    project.forward(
        "x", "return self.wide(self.first(x))", "self.first, self.wide = nn.Linear(4, 2100), nn.Linear(2100, 2100)"
    )
    archive = project.package() / "tiny.weights.safetensors"
    assert archive.samefile(next(tmp_path.glob(".buildtool/*/constant-fold/archive.safetensors")))
    before = archive.read_bytes()
    project.edit("model.py", "self.first(x))", "self.first(x)) @ (2 * self.first.weight)")
    project.package(output=tmp_path / "later")
    assert archive.read_bytes() == before
