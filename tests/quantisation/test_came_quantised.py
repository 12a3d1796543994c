"""Checkpoints and models that were quantised before they came."""

import json

import pytest
import safetensors.torch
import torch
from generation.models import small
from support.modules import compile_module
from support.project import Project
from torch import nn
from torch.ao import quantization
from torch.nn import functional

from buildtool.compiler.frontend.loading.quantised_modules import adopt_quantisation
from buildtool.compiler.frontend.loading.sources import load_model
from buildtool.compiler.frontend.loading.user_code import ImportRecorder
from buildtool.compiler.frontend.request import ModelSource
from buildtool.compiler.frontend.torch_internals import register_quantised_operators
from buildtool.errors import Error
from quantisation.test_calibrated import arithmetic
from quantisation.test_weight_only import kinds, stored_bytes

GROUP = 64


def words(steps, bits, places=None):
    """Packs along the last dimension."""
    fields = steps.long().unflatten(-1, (-1, 32 // bits))
    return (fields << bits * torch.tensor(places or range(32 // bits))).sum(-1).int()


def drawn(weight, bits, groups=None):
    outputs, depth = weight.shape
    groups = torch.arange(depth) // GROUP if groups is None else groups
    steps = torch.randint(2**bits, weight.shape)
    zeros = torch.randint(2 ** (bits - 1) - 3, 2 ** (bits - 1) + 3, (outputs, depth // GROUP))
    scales = ((torch.rand(zeros.shape) + 0.5) / 2 ** (bits + 1)).half()
    return steps, zeros, scales, (steps - zeros[:, groups]) * scales[:, groups].float()


def gptq(weight, bits=4):
    groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)) // GROUP
    steps, zeros, scales, values = drawn(weight, bits, groups)
    tensors = {"qweight": words(steps, bits).T, "qzeros": words(zeros.T - 1, bits), "scales": scales.T}
    return values, tensors | {"g_idx": groups.int()}, {"quant_method": "gptq", "bits": bits, "group_size": GROUP}


def awq(weight):
    steps, zeros, scales, values = drawn(weight, 4)
    qweight, qzeros = (words(each.T, 4, [0, 4, 1, 5, 2, 6, 3, 7]) for each in (steps, zeros))
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    return values, {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, settings


def compressed(weight):
    steps, _, scales, _ = drawn(weight, 4)
    tensors = {"weight_packed": words(steps, 4), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": GROUP}}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    return (steps - 8) * scales.float().repeat_interleave(GROUP, 1), tensors, settings


def block_fp8(weight):
    steps = (torch.randn(weight.shape) * torch.rand(weight.shape) ** 4 * 60).to(torch.float8_e4m3fn)
    scales = (torch.rand([-(-size // 128) for size in weight.shape]) + 0.5) / 100
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return steps.float() * spread, {"weight": steps, "weight_scale_inv": scales}, settings


def fp8_with_exponents(weight):
    _, tensors, settings = block_fp8(weight)
    exponents = torch.randint(118, 122, (len(weight), weight.shape[1] // 32), dtype=torch.uint8)
    values = tensors["weight"].float() * (exponents - 127.0).exp2().repeat_interleave(32, 1)
    return values, tensors | {"weight_scale_inv": exponents}, settings | {"weight_block_size": [1, 32]}


def saved_quantised(model, folder, quantise, **changed):
    """Leaves the model with the values that the checkpoint stands for."""
    model.save_pretrained(folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    for key in [key for key, value in state.items() if value.ndim == 2 and (".layers." in key or ".h." in key)]:
        if not key.endswith("gate.weight"):
            is_transposed = ".h." in key
            values, tensors, settings = quantise(state[key].T if is_transposed else state[key])
            state[key] = (values.T if is_transposed else values).contiguous()
            state |= {f"{key.removesuffix('weight')}?{name}": x.contiguous() for name, x in tensors.items()}
    plain = {key: value for key, value in state.items() if "?" not in key}
    replaced = {key.partition("?")[0] + "weight" for key in state if "?" in key}
    kept = {key.replace("?", ""): value for key, value in state.items() if key not in replaced}
    (folder / "model.safetensors").unlink()  # it is still mapped
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings | changed}
    (folder / "config.json").write_text(json.dumps(config))
    return type(model).from_pretrained(None, config=model.config, state_dict=plain).eval()


def loaded(folder):
    source = ModelSource("huggingface", folder.name, folder, folder, "AutoModelForCausalLM")
    return load_model(source, None, ImportRecorder(), lambda _: None)


def llama():
    return small("llama", hidden_size=192, intermediate_size=320, head_dim=32, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("make", "quantise", "target", "precision"),
    [
        (llama, gptq, "cpu", "fp32"),
        (llama, lambda weight: gptq(weight, 8), "cpu", "bf16"),
        (llama, awq, "sm_90", "fp16"),
        (llama, fp8_with_exponents, "cpu", "fp32"),
        (llama, block_fp8, "sm_90", "bf16"),
        (lambda: small("gpt2", hidden_size=64, num_attention_heads=2, head_dim=None), awq, "cpu", "bf16"),
        (
            lambda: small(
                "qwen3_moe", hidden_size=64, head_dim=32, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
            ),
            compressed,
            "cpu",
            "fp32",
        ),
    ],
)
def test_a_hub_format_keeps_its_numbers_and_its_size(tmp_path, make, quantise, target, precision):
    expected, ids = saved_quantised(make(), tmp_path / "hub", quantise), torch.arange(3, 12)[None]
    model = loaded(tmp_path / "hub")
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, expected(ids).logits, rtol=1e-4, atol=1e-4)
    inputs = {"input_ids": ("int64", [1, 9], (3, 98))}
    built = compile_module(model, tmp_path, inputs, outputs=["logits"], target=target, precision=precision)
    (record,) = built.assert_matches_eager()["outputs"]
    assert record["limit"] < (2e-4 if precision == "fp32" else 0.15)
    assert len(kinds(built.program)) >= 3
    assert stored_bytes(built.program) < 1.15 * (tmp_path / "hub" / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"bits": 3}, "quantised with gptq .* in 3 bits"),
        ({"checkpoint_format": "marlin"}, "in the layout 'marlin'"),
        ({"group_size": 32}, "the tensors of model.layers.0.* do not fit that format"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, changed, message):
    saved_quantised(llama(), tmp_path, gptq, **changed)
    with pytest.raises(Error, match=message):
        loaded(tmp_path)


class Converted(nn.Module):
    """As PT2E leaves a convolution, a linear layer, and one with only its weights quantised."""

    def __init__(self):
        super().__init__()
        register_quantised_operators()
        for name, shape in {"a": (24, 5, 3, 3), "b": (64, 24), "c": (40, 64)}.items():
            self.register_buffer(name, torch.randint(-128, 128, shape, dtype=torch.int8))
            self.register_buffer(f"{name}_scales", (torch.rand(shape[0]) + 0.5) / 400)
            self.register_buffer(f"{name}_zeros", torch.zeros(shape[0], dtype=torch.int64) + 3 * (name == "c"))

    def forward(self, x):
        operators = torch.ops.quantized_decomposed

        def rounded(x, *grid):
            return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *grid), *grid)

        def weight(name):
            parts = (getattr(self, name + part) for part in ("", "_scales", "_zeros"))
            return operators.dequantize_per_channel(*parts, 0, -128, 127, torch.int8)

        x = functional.conv2d(rounded(x, 0.03, -20, -128, 127, torch.int8), weight("a"), padding=1).relu()
        x = functional.linear(rounded(x.flatten(2).mT, 0.02, 7, 0, 255, torch.uint8), weight("b"))
        return functional.linear(x, weight("c"))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_pt2e_runs_in_integers(tmp_path, target):
    torch.manual_seed(0)
    built = compile_module(Converted(), tmp_path, {"x": ("float32", [2, 5, 6, 7])}, target=target)
    (record,) = built.assert_matches_eager()["outputs"]
    assert record["limit"] < 1e-2
    assert (arithmetic(built.program), kinds(built.program)) == (["int8", "int8", "float32"], ["int8"])


def test_a_model_trained_with_fake_quantisation(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 32, 3, padding=1), nn.Flatten(), nn.Linear(32 * 9, 48)
    model = nn.Sequential(quantization.QuantStub(), *layers)
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model.train(), inplace=True)(torch.randn(16, 16, 3, 3))
    with pytest.raises(Error, match="still observes its inputs"):
        adopt_quantisation(model)
    expected = model.eval().apply(quantization.disable_observer)(x := torch.randn(4, 16, 3, 3)).detach()
    adopt_quantisation(model)
    built = compile_module(model, tmp_path, {"input": ("float32", ["batch", 16, 3, 3])}, {"batch": 4}, ["y"])
    built.assert_matches_eager()
    assert (built.model(input=x)["y"] - expected).norm() < 1e-2 * expected.norm()
    assert arithmetic(built.program) == ["int8"] * 2


def test_unpacking_by_hand_earns_a_warning(tmp_path, capsys):
    project = Project(tmp_path)
    setup = "self.register_buffer('w', torch.randint(256, (4096, 2), dtype=torch.uint8))"
    project.forward("x", "return x @ (torch.cat([self.w & 15, self.w >> 4], 1).float() - 8).T", setup)
    assert "constant folding grows the weights from 8" in project.cli("build", "recipe.yaml").err
