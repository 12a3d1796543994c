"""Builds every family of transformers, timm, torchvision and diffusers, cut down and with dynamic sizes.

    python benchmarks/architectures/families.py [--target sm_90] [--jobs N] [--shard K/N] [PATTERN ...]

A pattern is matched with names such as `causal/llama` and `timm/resnet`. A family counts if eager runs it and
torch.export takes it at fixed sizes. The batch and every length are dynamic; so are height and width, where eager
takes others. The exit status is 1 if one is wrong or crashes the compiler.
"""

import argparse
import copy
import fnmatch
import importlib.util
import inspect
import io
import math
import multiprocessing
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import timm
import torch
import torchvision
import transformers
from configs import cut_down
from support.modules import compile_module, request_for
from transformers.models.auto import modeling_auto

from buildtool.compiler.frontend.capture.calling import FlatEntry
from buildtool.compiler.frontend.eager.examples import example_inputs, small_sizes
from buildtool.compiler.frontend.loading.weights import perturb
from buildtool.errors import Error
from buildtool.package import accuracy

MOST_PARAMETERS, MOST_SECONDS = 100e6, 600
MAPPINGS = {
    "causal": ["CAUSAL_LM"],
    "masked": ["MASKED_LM"],
    "seq2seq": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "vision": ["IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION"],
    "audio": ["CTC", "AUDIO_CLASSIFICATION", "SPEECH_SEQ_2_SEQ"],
}
BARE = "pp_lcnet", "pp_ocr"  # their outputs have no logits
FADING = "vision/d_fine", "vision/pp_doclayout_v4"
DIMS = {"batch": 3, "length": 140, "target": 20, "samples": (2000, 6000), "frames": (40, 100), "h": (2, 5), "w": (2, 5)}
IDS = "int64", ["batch", "length"], (3, 99)
ATTENDING = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1}
LATENTS = {"hidden_states": ("float32", ["batch", 4, "2*h", "2*w"]), "timestep": ("int64", ["batch"], (0, 999))}
TEXT = {"encoder_hidden_states": ("float32", ["batch", "target", 32])}
SAMPLE = {"sample": LATENTS["hidden_states"], "timestep": LATENTS["timestep"]}
POOLED = {"pooled_projections": ("float32", ["batch", 16])}
JOINT = ATTENDING | {"in_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 16}
DIFFUSERS = {
    "UNet2DModel": (
        BLOCKS | {"in_channels": 4, "down_block_types": ["AttnDownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2},
        SAMPLE,
    ),
    "UNet2DConditionModel": (
        BLOCKS
        | {"cross_attention_dim": 32, "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"]}
        | {"up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"]},
        SAMPLE | TEXT | {"sample": ("float32", ["batch", 4, "h + 4", "w + 4"])},
    ),
    "AutoencoderKL": (
        BLOCKS | {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2},
        {"sample": ("float32", ["batch", 3, "8*h", "8*w"])},
    ),
    "VQModel": ({}, {"sample": ("float32", ["batch", 3, "8*h", "8*w"])}),
    "DiTTransformer2DModel": (
        ATTENDING | {"sample_size": 8},
        LATENTS | {"hidden_states": ("float32", ["batch", 4, 8, 8]), "class_labels": ("int64", ["batch"], (0, 9))},
    ),
    "PixArtTransformer2DModel": (ATTENDING | {"sample_size": 8, "cross_attention_dim": 32}, LATENTS | TEXT),
    "SD3Transformer2DModel": (JOINT | {"sample_size": 16, "caption_projection_dim": 32}, LATENTS | TEXT | POOLED),
    "FluxTransformer2DModel": (
        JOINT | {"num_single_layers": 1, "axes_dims_rope": (4, 6, 6)},
        {"hidden_states": ("float32", ["batch", "length", 4]), "timestep": ("float32", ["batch"], (0, 1))}
        | {"img_ids": ("float32", ["length", 3]), "txt_ids": ("float32", ["target", 3])}
        | TEXT
        | POOLED,
    ),
}


def images(name, channels, size):
    """First with dynamic sides, in steps of a usual stride; then at the model's own size."""
    sides = size if isinstance(size, list | tuple) else (size, size)
    return [{name: ("float32", ["batch", channels, *each])} for each in (("32*h", "32*w"), sides)]


def from_transformers(group, family, class_name):
    kind, model_class = transformers.CONFIG_MAPPING[family], getattr(transformers, class_name)
    settings = cut_down(kind().to_dict(), group == "causal")
    config = kind.from_dict(settings | ({"use_cache": False} if "use_cache" in settings else {}))
    with torch.device("meta"):
        assert model_class._from_config(config).num_parameters() < MOST_PARAMETERS, "too large"
    model, takes = (
        model_class._from_config(config, dtype=torch.float32),
        inspect.signature(model_class.forward).parameters,
    )
    rest = {"decoder_input_ids": ("int64", ["batch", "target"], (3, 99))} if "decoder_input_ids" in takes else {}
    if group == "vision":
        vision = getattr(config, "vision_config", config)
        choices = images("pixel_values", getattr(vision, "num_channels", 3), getattr(vision, "image_size", None) or 224)
    elif group == "audio":
        name, bins = model.main_input_name, getattr(getattr(config, "encoder_config", config), "num_mel_bins", 80)
        shapes = (
            ["samples"],
            *(["frames", n] for n in (bins, 160, 320)),
            [bins, 74],
            [getattr(config, "max_length", 9), bins],
        )
        choices = [{name: ("float32", ["batch", *shape])} for shape in shapes]
    else:
        choices = [{"input_ids": IDS, "attention_mask": (*IDS[:2], (0, 1))}, {"input_ids": IDS}]
    output = "predicted_depth" if "Depth" in class_name else "logits"
    return model, [each | rest for each in choices], "last_hidden_state" if family.startswith(BARE) else output


def from_timm(names):
    def count(name):
        with torch.device("meta"):
            return sum(each.numel() for each in timm.create_model(name).parameters())

    hinted = [name for name in names if any(word in name for word in ("tiny", "nano", "atto", "small", "18", "0"))]
    name = min((hinted or names)[:6], key=count)
    assert count(name) < MOST_PARAMETERS, "too large"
    channels, *size = (model := timm.create_model(name)).pretrained_cfg["input_size"]
    return model, images(next(iter(inspect.signature(model.forward).parameters)), channels, size), None


def from_torchvision(name):
    takes = inspect.signature(torchvision.models.get_model_builder(name)).parameters
    model = torchvision.models.get_model(name, **({"weights_backbone": None} if "weights_backbone" in takes else {}))
    first = next(iter(inspect.signature(model.forward).parameters))
    return model, images(first, 3, 299 if "inception" in name else 224), None


def from_diffusers(name):
    import diffusers

    settings, inputs = DIFFUSERS[name]
    return getattr(diffusers, name)(**settings), [inputs], "sample"


def families():
    found = {}
    for group, mappings in MAPPINGS.items():
        for names in (getattr(modeling_auto, f"MODEL_FOR_{each}_MAPPING_NAMES") for each in mappings):
            for family, classes in names.items():
                first = classes if isinstance(classes, str) else classes[0]
                found.setdefault(f"{group}/{family}", partial(from_transformers, group, family, first))
    found |= {
        f"timm/{x}": partial(from_timm, names) for x in timm.list_modules() if (names := timm.list_models(module=x))
    }
    for module in (torchvision.models, torchvision.models.segmentation):
        weights = {
            x: next(iter(torchvision.models.get_model_weights(x))) for x in torchvision.models.list_models(module)
        }
        for name in sorted(weights, key=lambda name: weights[name].meta["num_params"]):
            family = torchvision.models.get_model_builder(name).__module__.rpartition(".")[2]
            found.setdefault(f"torchvision/{family}", partial(from_torchvision, name))
    if importlib.util.find_spec("diffusers"):
        found |= {f"diffusers/{name}": partial(from_diffusers, name) for name in DIFFUSERS}
    return found


@torch.no_grad()
def working_inputs(model, choices, output):
    """The first with which eager runs at the smallest, largest and oblong sizes, and export at small ones."""
    for inputs in choices:
        dims = {
            x: y
            for x, y in DIMS.items()
            if any(x in str(e).replace("*", " ").split() for z in inputs.values() for e in z[1])
        }
        request = request_for(inputs, dims, output and [output])
        (entry,), ends = (
            request.entries,
            [{dim.name: getattr(dim, end) for dim in request.dims} for end in ("min", "max")],
        )
        oblong = ends[0] | {name: size + 2 for name, size in ends[0].items() if name == "w"}
        tried = copy.deepcopy(model)  # Swin shrinks its windows for good at a small image
        try:
            for sizes in (*ends, oblong, small_sizes(request.dims)):
                results = FlatEntry(tried, entry)(*(tensors := example_inputs(entry, sizes, 0).values()))
        except Exception as error:
            failure = error
            continue
        assert not any(math.isnan(each.sum()) for each in results), "its results are NaN"
        torch.export.export(FlatEntry(tried, entry), tuple(tensors), strict=False)
        return inputs, dims
    raise failure


@torch.no_grad()
def fit_batch_norms(model, inputs):
    """A random backbone's features fade until all of a detector's proposals tie, and rounding alone picks the best."""

    def fit(norm, arguments):
        norm.running_mean.copy_(arguments[0].mean((0, 2, 3)))
        norm.running_var.copy_(arguments[0].square().mean().expand_as(norm.running_var))

    hooks = [each.register_forward_pre_hook(fit) for each in model.modules() if hasattr(each, "running_var")]
    model(torch.randn(2, *(128 if isinstance(size, str) else size for size in inputs["pixel_values"][1][1:])))
    for hook in hooks:
        hook.remove()


def outcome(options, name):
    def give_up(*_):
        raise TimeoutError(f"over {MOST_SECONDS} s")

    warnings.simplefilter("ignore")
    sys.stderr = io.StringIO()  # torch prints each graph that it fails to export
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(MOST_SECONDS)
    try:
        model, choices, output = families()[name]()
        perturb(model)
        inputs, dims = working_inputs(model.eval().requires_grad_(False), choices, output)
        if name in FADING:
            fit_batch_norms(model, inputs)
    except Exception as error:
        return name, "left out", repr(error)
    try:
        with tempfile.TemporaryDirectory() as folder:
            start, settings = time.perf_counter(), {"target": options.target, "precision": options.precision}
            built = compile_module(model, Path(folder), inputs, dims, output and [output], **settings)
            verdict, graphs = built.verdict(), len(built.program.entries[0].graphs)
    except Exception as error:
        return name, "refused" if isinstance(error, Error) else "CRASHED", f"{type(error).__name__}: {error}"
    if not accuracy.passes(verdict):
        return name, "WRONG", accuracy.explain_failure(verdict, options.precision)
    note = f"{', '.join(dims)}; {graphs} graph{'s' * (graphs > 1)}; {time.perf_counter() - start:.0f} s"
    return name, "matches" if verdict["verified"] else "unchecked", note


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--shard", default="1/1", metavar="K/N", help="only every Nth family, from the Kth")
    parser.add_argument("--after", type=Path, metavar="LOG", help="leave out those that match in an earlier output")
    parser.add_argument("--jobs", type=int, default=1)
    options, counts = parser.parse_args(), Counter()
    shard, shards = map(int, options.shard.split("/"))
    names = [name for name in families() if any(fnmatch.fnmatch(name, each) for each in options.patterns)]
    done = options.after.read_text() if options.after else ""
    names = [name for name in names[shard - 1 :: shards] if f"\n{name}: matches" not in f"\n{done}"]
    importlib.import_module("torch._dynamo")  # once, and not in each child
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for name, result, note in pool.imap_unordered(partial(outcome, options), names):
            counts[result] += 1
            print(f"{name}: {result}: {' '.join(note.split())[:600]}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))
    return bool(counts["WRONG"] or counts["CRASHED"])


if __name__ == "__main__":
    sys.exit(main())
