"""Builds models that each format's own library has quantised, and compares them with that library's results.

    python benchmarks/quantisation/formats.py [CASE ...]

It needs torchao, compressed-tensors, autoawq and auto-gptq. An archive's size is a share of the model's in fp32.
"""

import argparse
import json
import runpy
import tempfile
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import buildtool
from buildtool.tasks.engine.progress import Progress

IDS = torch.arange(3, 19)[None]
X = torch.randn(8, 256, generator=torch.Generator().manual_seed(1))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, initializer_range=0.06, **sizes))
    return model.eval(), [name for name, x in model.named_modules() if isinstance(x, nn.Linear) and "layers" in name]


def as_checkpoint(model, state, settings, folder):
    model.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: value.contiguous() for key, value in state.items()}, folder / "model.safetensors")
    return hub_recipe(folder), {"input_ids": IDS}, model(IDS).logits, 4 * model.num_parameters()


def hub_recipe(folder):
    inputs = {"input_ids": {"dtype": "int64", "shape": list(IDS.shape), "range": [0, 31]}}
    return {"model": {"huggingface": str(folder), "class": "AutoModelForCausalLM"}, "inputs": inputs}


def awq(folder):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, names = llama()
    state = dict(model.state_dict())
    for name in names:
        layer = model.get_submodule(name)
        groups = layer.weight.unflatten(1, (-1, 128))
        scales = ((groups.amax(2) - groups.amin(2)) / 14).half()
        zeros = (-groups.amin(2) / scales).ceil()
        packed = WQLinear_GEMM.from_linear(layer, 4, 128, False, scales.T.contiguous(), zeros.T.contiguous())
        del state[f"{name}.weight"]
        state |= {f"{name}.{key}": value for key, value in packed.state_dict().items()}
        layer.weight.data = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 128).T
    return as_checkpoint(model, state, {"quant_method": "awq", "bits": 4, "group_size": 128}, folder)


def gptq(folder, reorders):
    # The package no longer imports beside transformers, but the file of its layer does.
    file = metadata.distribution("auto_gptq").locate_file("auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    layer_class = runpy.run_path(str(file))["QuantLinear"]
    model, names = llama()
    state = dict(model.state_dict())
    for name in names:
        layer = model.get_submodule(name)
        order = (torch.randperm if reorders else torch.arange)(layer.in_features)
        groups = layer.weight[:, order].unflatten(1, (-1, 128))
        scales = ((groups.amax(2) - groups.amin(2)) / 14).half().float()
        packed = layer_class(4, 128, layer.in_features, layer.out_features, False, weight_dtype=torch.float32)
        packed.pack(layer, scales, (-groups.amin(2) / scales).ceil(), (order.argsort() // 128).int())
        del state[f"{name}.weight"]
        state |= {f"{name}.{key}": value for key, value in packed.state_dict().items()}
        layer.weight.data = packed(torch.eye(layer.in_features)).T
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": reorders, "sym": False}
    return as_checkpoint(model, state, settings, folder)


def compressed_tensors(folder, **weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    (model, names), (plain, _) = llama(), llama()
    arguments = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name in names:
        layer = model.get_submodule(name)
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        blocks = layer.weight.view(rows, len(layer.weight) // rows, columns, -1)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
        layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))
        rounded = fake_quantize(layer.weight, layer.weight_scale, getattr(layer, "weight_zero_point", None), arguments)
        plain.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    plain.config.save_pretrained(folder)
    compressor.update_config(str(folder))
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    return as_checkpoint(plain, model.state_dict(), settings, folder)


def block_fp8(folder):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = transformers.FineGrainedFP8Config()
    quantiser = argparse.Namespace(quantization_config=settings)
    model, names = llama()
    state = dict(model.state_dict())
    for name in names:
        state |= Fp8Quantize(quantiser).convert({f"{name}.weight": [state[f"{name}.weight"]]})
        given = {"weight": [state[f"{name}.weight"]], "weight_scale_inv": [state[f"{name}.weight_scale_inv"]]}
        (values,) = Fp8Dequantize(quantiser).convert(given, full_layer_name=name).values()
        model.get_submodule(name).weight.data = values.float()
    return as_checkpoint(model, state, json.loads(json.dumps(settings.to_dict())), folder)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)).eval()


def with_torchao(kind):
    from torchao import quantization

    groups = quantization.PerGroup(64)
    config = {
        "int8": quantization.Int8WeightOnlyConfig,
        "int8-dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
        "int4": partial(quantization.IntxWeightOnlyConfig, torch.int4, groups),
        "int4-asymmetric": partial(
            quantization.IntxWeightOnlyConfig, torch.int4, groups, mapping_type=quantization.MappingType.ASYMMETRIC
        ),
        "int4-dynamic": partial(quantization.Int8DynamicActivationIntxWeightConfig, torch.int4, groups),
    }[kind]
    quantization.quantize_(model := layers(), config())
    return model


def torchao(folder, kind):
    source = {"python": f"{__file__}:with_torchao", "args": {"kind": kind}}
    recipe = {"model": source, "inputs": {"input": {"dtype": "float32", "shape": list(X.shape)}}}
    return recipe, {"input": X}, with_torchao(kind)(X), 4 * sum(x.numel() for x in layers().parameters())


def pt2e(folder):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    torch.manual_seed(0)
    convolution = nn.Unflatten(1, (16, 4, 4)), nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    model = nn.Sequential(*convolution, nn.Flatten(), layers()).eval()
    quantiser = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    (prepared := prepare_pt2e(torch.export.export(model, (X,)).module(), quantiser))(X)
    torch.export.save(torch.export.export(converted := convert_pt2e(prepared), (X,)), folder / "model.pt2")
    size = 4 * sum(x.numel() for x in model.parameters())
    return {"model": {"exported": str(folder / "model.pt2")}}, {"input": X}, converted(X), size


CASES = {
    "awq": awq,
    "gptq": partial(gptq, reorders=False),
    "gptq-reordered": partial(gptq, reorders=True),
    "packed-int4": partial(compressed_tensors, num_bits=4, strategy="group", group_size=128),
    "packed-int4-asymmetric": partial(compressed_tensors, num_bits=4, strategy="group", group_size=32, symmetric=False),
    "packed-int8": partial(compressed_tensors, num_bits=8, strategy="channel"),
    "tensor-fp8": partial(compressed_tensors, num_bits=8, type="float", strategy="tensor"),
    "blocks-fp8": partial(compressed_tensors, num_bits=8, type="float", strategy="block", block_structure=[128, 128]),
    "transformers-fp8": block_fp8,
    **{
        f"torchao-{kind}": partial(torchao, kind=kind)
        for kind in ("int8", "int8-dynamic", "int4", "int4-asymmetric", "int4-dynamic")
    },
    "pt2e": pt2e,
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    failed = False
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as temporary:
            (folder := Path(temporary, "model")).mkdir()
            recipe, inputs, expected, size = CASES[name](folder)
            (file := Path(temporary, "recipe.yaml")).write_text(json.dumps({"name": "m", "autotune": "off", **recipe}))
            places = {"output": Path(temporary, "dist"), "build_dir": Path(temporary, "build")}
            if not (result := buildtool.build(file, progress=Progress(), check=False, **places)).ok:
                print(f"{name}: {result.failures()}", flush=True)
                failed = True
                continue
            package = result.packages[0].path
            (found,) = buildtool.load(package)(**inputs).values()
            error, share = (
                (found - expected).norm() / expected.norm(),
                (package / "m.weights.safetensors").stat().st_size / size,
            )
            print(f"{name}: error {error:.1e}, archive {share:.2f}", flush=True)
            failed |= not error < 1e-2
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
