"""What small weights cost a language model in perplexity, beside llama.cpp's Q4_0. It needs the `gguf` package.

    python benchmarks/quantisation/perplexity.py HuggingFaceTB/SmolLM2-135M int8 int4 int4-calibrated

The text is Python's own documentation, 4,096 tokens in pieces of 512, and calibration takes other chapters.
Q4_0 is eager with its layers rounded by `gguf`, and its embedding at Q8_0, as llama.cpp's files have it.
"""

import argparse
import json
import math
import re
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import torch
import transformers

import buildtool

LENGTH = 512
MEASURED = "execmodel", "objects", "import", "naming", "function", "class", "comparisons", "calls"
CALIBRATING = "types", "specialnames", "formatstrings", "debugger"


def pieces(tokenizer, chapters):
    texts = (re.sub(r"(?<!\n)\n *(?!\n)", " ", topics[chapter]) for chapter in chapters)
    return np.array([tokenizer(text, truncation=True, max_length=LENGTH).input_ids for text in texts])


def perplexity(logits_of, tokens):
    losses = (
        torch.nn.functional.cross_entropy(torch.as_tensor(logits_of(row))[:-1], torch.as_tensor(row[1:]))
        for row in tokens
    )
    return math.exp(sum(losses) / len(tokens))


def round_as_llama_cpp(model):
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q4_0" if ".layers." in name else "Q8_0"]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("weights", nargs="+", choices=("int8", "int4", "int4-calibrated"))
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks/perplexity"))
    parser.add_argument("--set", dest="settings", action="append", default=[], help="a field of the recipes")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = pieces(tokenizer, MEASURED)
    np.savez(options.folder / "real.npz", input_ids=pieces(tokenizer, CALIBRATING))

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    exact = perplexity(lambda row: model(torch.as_tensor(row[None])).logits[0], tokens)
    round_as_llama_cpp(model)
    rounded = perplexity(lambda row: model(torch.as_tensor(row[None])).logits[0], tokens)
    print(f"fp32: {exact:.3f}; Q4_0: {rounded / exact - 1:+.2%}", flush=True)
    for weights in options.weights:
        kind, _, calibrated = weights.partition("-")
        recipe = {
            "name": "model",
            "model": {"huggingface": options.model},
            "generate": {"max_length": LENGTH, "max_sequences": 2},
            "precision": {"default": "bf16", "weights": kind},
            **({"calibration": "real.npz"} if calibrated else {}),
        }
        (options.folder / "recipe.yaml").write_text(json.dumps(recipe))
        places = {"output": options.folder / weights, "build_dir": options.folder / "build"}
        (package,) = buildtool.build(options.folder / "recipe.yaml", settings=options.settings, **places).packages
        built = buildtool.load(package.path)
        found = perplexity(lambda row, built=built: built.sequence().append(row, all_logits=True), tokens)
        size = (package.path / "model.weights.safetensors").stat().st_size
        print(f"{weights}: {found / exact - 1:+.2%}, {size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
