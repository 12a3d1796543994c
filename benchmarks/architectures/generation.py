"""Builds every causal family of transformers with `generate:`, cut down and randomly weighted, and applies the gate.

python benchmarks/architectures/generation.py [--target cpu] [--precision fp32] [--jobs N] [--survey] [FAMILY ...]

`--encoder-decoders` takes those families instead.
A family counts if eager's `generate()` runs on its cut-down config. `--survey` stops before tracing.
The exit status is 1 if one fails the gate or crashes the compiler.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import torch
import transformers
from configs import cut_down
from support.modules import compile_module, request_for
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from buildtool.compiler.frontend.generation.steps import Steps
from buildtool.compiler.frontend.loading.weights import perturb
from buildtool.compiler.frontend.request import GenerateRequest
from buildtool.errors import Error
from buildtool.formats.generation import TOKENS
from buildtool.package import accuracy

REQUEST, MOST_PARAMETERS = GenerateRequest(max_length=100, max_sequences=3), 30e6


def small_model(family, has_encoder):
    kind, auto = transformers.CONFIG_MAPPING[family], transformers.AutoModelForCausalLM
    settings, inputs = cut_down(kind().to_dict(), not has_encoder), torch.tensor([[5, 6, 7]])
    if has_encoder:
        assert settings["is_encoder_decoder"], "it has no encoder"
        settings["decoder_start_token_id"], auto = 2, transformers.AutoModelForSeq2SeqLM
    if has_encoder and "num_mel_bins" in settings:
        auto = transformers.AutoModelForSpeechSeq2Seq
        inputs = torch.zeros(1, settings["num_mel_bins"], 2 * settings["max_source_positions"])
    config = kind.from_dict(settings)
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < MOST_PARAMETERS, "too large"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    perturb(model)
    model.eval().requires_grad_(False).generate(inputs, max_new_tokens=2, do_sample=False)
    return model


def outcome(options, family):
    torch.set_num_threads(1)
    try:
        model = small_model(family, options.encoder_decoders)
    except Exception as error:
        return family, "skipped", f"{type(error).__name__}: {error}"
    try:
        if options.survey:
            return family, "accepted", f"{len(Steps(model, request_for({}, generate=REQUEST)).decoder.layers)} layers"
        with tempfile.TemporaryDirectory() as folder:
            settings = {"generate": REQUEST, "target": options.target, "precision": options.precision}
            compiled = compile_module(model, Path(folder), {}, **settings)
            verdict, chunk = compiled.verdict(), next(dim.high for dim in compiled.program.dims if dim.name == TOKENS)
    except Error as error:
        if options.traceback:
            raise
        return family, "refused", str(error).partition("because ")[2] or str(error)
    except Exception as error:
        if options.traceback:
            raise
        return family, "CRASHED", f"{type(error).__name__}: {error}"
    detail = f"{verdict['outputs'][0]['error']:.1e}, with chunks of {chunk}"
    return family, "matches" if accuracy.passes(verdict) else "WRONG", detail


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--survey", action="store_true")
    parser.add_argument("--traceback", action="store_true", help="stop at the first refusal or crash")
    parser.add_argument("--encoder-decoders", action="store_true")
    options = parser.parse_args()
    every = [*MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "whisper"]
    families = options.families or (every if options.encoder_decoders else list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter()
    with contextlib.closing(multiprocessing.Pool(options.jobs)) as pool:
        for family, result, detail in pool.imap_unordered(partial(outcome, options), families):
            counts[result] += 1
            print(f"{family:28} {result:9} {' '.join(detail.split())[:300]}", flush=True)
    print(dict(counts))
    return int(counts["WRONG"] + counts["CRASHED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
