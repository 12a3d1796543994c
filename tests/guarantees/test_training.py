"""Forward and backward in one library; and no layout pass can break what a kernel relies on."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiler.harness import capture, choose_with, perturbed
from support.modules import compile_module
from torch import nn

from buildtool import Error
from buildtool.compiler import driver, schedule
from buildtool.compiler.backends.gpu.kinds import candidates
from buildtool.compiler.ir.index import dense_strides
from buildtool.compiler.ir.kernel import Attention, Gemm
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Load
from buildtool.compiler.options import LowerOptions
from buildtool.reference import read_cases
from buildtool.targets import TARGETS


class Attending(nn.Module):
    """A bias shared by the batch, as in MaxViT; one shared by heads and queries; and causal, grouped heads."""

    def __init__(self, only_the_first):
        super().__init__()
        self.only_the_first = only_the_first
        self.table, self.norm, self.project = nn.Embedding(20, 24, padding_idx=3), nn.LayerNorm(24), nn.Linear(24, 72)
        self.bias, self.keyed = nn.Parameter(torch.randn(2, 150, 150)), nn.Linear(24, 1, bias=False)

    def forward(self, ids):
        x, length = self.norm(self.table(ids)), ids.shape[1]
        q, k, v = self.project(x).unflatten(2, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        first = F.scaled_dot_product_attention(q, k, v, self.bias[:, :length, :length])
        if self.only_the_first:
            return first.square().mean()
        second = F.scaled_dot_product_attention(first, k, v[..., :5], self.keyed(x).mT[:, None], scale=0.5)
        third = F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)
        return second.square().mean() + (third * first).sin().mean()


class Seeing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 1, 1)),
            *(nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8), nn.GELU(), nn.AvgPool2d(3, 2, 1, True, False)),
            *(nn.ConvTranspose2d(8, 16, 3, 2, groups=2), nn.GroupNorm(4, 16), nn.Dropout2d(0.3), nn.SiLU()),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 5)),
        )
        self.unused, self.frozen = nn.Linear(2, 2), nn.Parameter(torch.randn(5), requires_grad=False)

    def forward(self, x, label):
        logits = self.layers(x) + self.frozen
        with torch.no_grad():
            weight = logits.abs().mean()
        return F.cross_entropy(logits, label) * weight, logits


def trained(kind, folder, inputs, dims, outputs=("loss",), **options):
    torch.manual_seed(0)
    return compile_module(perturbed(kind()), folder, inputs, dims, outputs, loss="loss", train=True, **options)


def is_interpreted(target):
    return target == "sm_90" and not torch.cuda.is_available()


def assert_passes_the_gate(library):
    """Triton's interpreter has time for one case."""
    library.assert_matches_eager(slice(1 if is_interpreted(library.program.target) else None))


@pytest.mark.parametrize(
    ("target", "precision", "dims"),
    [
        ("cpu", "fp32", {"batch": 3, "length": 150}),
        ("sm_90", "bf16", {"batch": (2, 2), "length": (70, 70)}),
    ],
)
def test_attention_has_a_fused_backward_pass_with_its_bias(tmp_path, target, precision, dims):
    inputs = {"ids": ("int64", ["batch", "length"], (0, 19))}
    brief = is_interpreted(target)
    library = trained(lambda: Attending(brief), tmp_path, inputs, dims, target=target, precision=precision)
    assert_passes_the_gate(library)
    (entry,) = library.program.entries
    assert [type(launch.kernel.body).__name__ for launch in entry.launches].count("AttentionBackward") == (
        4 if brief else 11
    )
    sizes = {dim.name: dim.high for dim in library.program.dims}
    assert (
        max(each.elements.at(sizes) for each in entry.buffers if each.role == "scratch") < 3 * 2 * 150**2
    )  # the scores


@pytest.mark.parametrize(("target", "queries", "keys"), [("cpu", 300, 270), ("cpu", 90, 300), ("sm_90", 140, 100)])
def test_causal_gradients_skip_the_hidden_keys(tmp_path, target, queries, keys):
    class Causal(nn.Module):
        def forward(self, q, k):
            return F.scaled_dot_product_attention(q, k, k.cos(), is_causal=True).sin().sum()

    inputs = {"q": ("float32", [1, 1, queries, 8]), "k": ("float32", [1, 1, keys, 8])}
    assert_passes_the_gate(library := trained(Causal, tmp_path, inputs, {}, target=target, wrt=["q", "k"]))
    bodies = [launch.kernel.body for launch in library.program.entries[0].launches]
    assert [min(x.constant for x in body.band) for body in bodies if hasattr(body, "band")] == [1, 0, 0]


class Windows(nn.Module):
    """The bias comes from a table, and so has its heads innermost."""

    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Parameter(torch.randn(7, 2)), torch.randint(7, (72, 72))

    def forward(self, x):
        q, k, v = x.unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, self.table[self.places].permute(2, 0, 1)).sin().sum()


@pytest.mark.parametrize("is_specialised", [0, 1])
def test_a_gpus_attention_keeps_its_statistics_and_reads_its_bias_along_the_keys(tmp_path, monkeypatch, is_specialised):
    def pick(kernel):
        first = dict(candidates(kernel, {}, TARGETS["sm_90"], 1, False)[0])
        specialised = {"block_rows": 128, "block_keys": 64, "stages": 2, "tma": 1, "warp_specialise": 1}
        return first | specialised if is_specialised and isinstance(kernel.body, Attention) else first

    choose_with(monkeypatch, pick, {})
    inputs = {"x": ("float32", [4, 72, 192])}
    library = trained(Windows, tmp_path, inputs, {}, target="sm_90", precision="bf16", wrt=["x"])
    (forward,) = (kernel.body for kernel in library.program.kernel_names if isinstance(kernel.body, Attention))
    assert [bias.index[0].stride(forward.key_axis).constant for bias in find(Load, forward.score)] == [1]
    assert_passes_the_gate(library)


def test_max_pools_give_each_gradient_to_its_winner(tmp_path):
    """With ties, windows that overlap or skip, and a last window that overhangs."""

    class Pools(nn.Module):
        def forward(self, x):
            x = x + (x.round() - x).detach()
            pooled = F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, (2, 3), (3, 1), (1, 0), (2, 3), ceil_mode=True)
            pooled += F.max_pool2d(x[0], 2), F.max_pool3d(x, (2, 1, 3), (1, 2, 2)), F.max_pool1d(x[0], 4, 3, 2)
            return sum((each * torch.arange(each.shape[-1]).cos()).sum() for each in pooled)

    inputs = {"x": ("float32", [2, 3, 11, "width"])}
    assert_passes_the_gate(trained(Pools, tmp_path, inputs, {"width": (9, 40)}, wrt=["x"]))


@pytest.mark.parametrize(("target", "batch"), [("cpu", "batch"), ("sm_90", 2)])
def test_a_convolutional_training_step(tmp_path, target, batch):
    inputs = {"x": ("float32", [batch, 3, 10, 12]), "label": ("int64", [batch], (0, 4))}
    library = trained(
        Seeing, tmp_path, inputs, {"batch": 5} if target == "cpu" else {}, ["loss", "logits"], target=target
    )
    assert_passes_the_gate(library)
    names = [port.name for port in library.program.entries[0].outputs]
    assert names == [
        "loss",
        "logits",
        *(f"grad.{name}" for name, _ in library.module.named_parameters() if name != "frozen"),
    ]


class Cancelling(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.norm = nn.Linear(6, 24), nn.BatchNorm1d(24)

    def forward(self, x):
        return self.norm(self.shift(x)).sin().mean()


def test_a_gradient_that_is_only_noise_is_held_to_its_neighbours_error(tmp_path):
    verdict = trained(Cancelling, tmp_path, {"x": ("float32", [500, 6])}, {}).assert_matches_eager()
    record = next(each for each in verdict["outputs"] if each["output"] == "grad.shift.bias")
    cases = read_cases(tmp_path / "reference.safetensors")
    noise, weights = (np.abs(cases[0].outputs[f"grad.shift.{name}"].sample).mean() for name in ("bias", "weight"))
    assert record["eager_error"] > 0.5 and record["limit"] * noise < 1e-4 * weights


class Dropping(nn.Module):
    def forward(self, x):
        heads = x[:64].reshape(1, 2, 4, 8)
        attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
        return F.dropout(x, 0.25, self.training), torch.randn_like(x), torch.randperm(9), attended


def test_random_numbers_follow_the_contexts_seed(tmp_path):
    library = compile_module(Dropping(), tmp_path, {"x": ("float32", [40_000])}, train=True)
    library.assert_matches_eager()
    x, model = np.ones(40_000, np.float32), library.model
    context = model.context(seed=2**63 + 5)
    first, second = context(x), context(x)
    kept, again, other = (each["output_0"] > 0 for each in (first, second, model.context(seed=6)(x)))
    assert kept.mean() == pytest.approx(0.75, abs=0.01) and first["output_0"].max() == pytest.approx(4 / 3)
    assert max(abs(np.corrcoef(kept, each)[0, 1]) for each in (again, other, np.roll(kept, 1))) < 0.02
    assert (first["output_1"].mean(), first["output_1"].std()) == pytest.approx((0, 1), abs=0.02)
    context.reset()
    assert np.array_equal(context(x)["output_0"], first["output_0"])


@pytest.mark.parametrize(
    ("loss", "message"), [("z", "there is no output 'z'"), ("y", r"'y' has shape \[1, 3\], and a loss is one number")]
)
def test_a_loss_must_be_one_number_among_the_outputs(project, loss, message):
    project.set(gradients={"loss": loss})
    with pytest.raises(Error, match=message):
        project.build()


def test_a_recipe_trains_and_keeps_its_running_statistics(project):
    project.forward("x", "return self.norm(x).pow(3).mean(), self.norm.running_mean", "self.norm = nn.BatchNorm1d(4)")
    project.set(
        model={"python": "model.py:Net", "train": True}, outputs=["loss", "mean"], dims={"batch": {"min": 3, "max": 8}}
    )
    project.set(gradients={"loss": "loss", "wrt": "parameters"})
    model, eager = project.load(), project.eager().train().requires_grad_()
    for x in torch.randn(2, 6, 4):
        found, (loss, mean) = model(x), eager(x)
        torch.testing.assert_close(found["mean"], mean)
        torch.testing.assert_close(found["grad.norm.weight"], torch.autograd.grad(loss, eager.norm.weight)[0])


@pytest.mark.parametrize(
    ("kind", "operand", "message"),
    [(Attention, "key", "contiguous"), (Gemm, "left", "contiguous"), (Gemm, "right", "in panels")],
)
def test_a_layout_pass_that_breaks_a_kernels_strides_is_caught(monkeypatch, kind, operand, message):
    def transposing(program):
        for nest in program.nests:
            if (
                isinstance(nest.body, kind)
                and (old := program.buffers[getattr(nest.body, operand).buffer]).role != "input"
            ):
                program.buffers[old.name] = replace(old, strides=dense_strides(old.shape, range(len(old.shape))[::-1]))

    graph, _ = capture(nn.TransformerEncoderLayer(16, 2, 32, 0.0).eval(), [torch.randn(5, 3, 16)])
    monkeypatch.setitem(schedule.PASSES, "transposing", transposing)
    with pytest.raises(Error, match=rf"internal error.* needs .*{message}\n +kernel \w+\(in0: float32"):
        driver.lower(graph, LowerOptions(TARGETS["x86-64-v3"]))
