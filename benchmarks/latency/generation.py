"""Times packages that generate text in bf16, beside a peer. A row is MODEL:SEQUENCES:CONTEXT[:WEIGHTS].

    python benchmarks/latency/generation.py llama-1b:1:128 llama-1b:32:512 --device cuda --torch-compile
    python benchmarks/latency/generation.py HuggingFaceTB/SmolLM2-360M:1:4000 --llama-cpp llama-bench model.gguf

A model is a hub id, or one of the shapes in language_models.py. The figures, in ms:

    step      one decoding step, with its inputs already on the device, and a wait after each
    token     from one token of `stream` to the next, which adds scheduling, copies and Python
    generate  a whole call for each new token, from a short prompt to twice the context, where that is up to 1,024
    prefill   a prompt as long as the context, for one sequence

The step's logits are checked against eager in fp32, and may be three times as far from it as eager in bf16 is. With
WEIGHTS of int4 or int8, they may also be half as far again as the gate found that quantisation moves eager.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import language_models
import torch
from checking import is_wrong, relative_error, room_for_quantisation
from timing import measure, print_kernels

import buildtool
from buildtool.package.generating import GenerationBenchmark

NEW_TOKENS, SHORT_PROMPT, MOST_SEQUENCES = 32, 8, 32


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--torch-compile", action="store_true", help="in a CUDA graph, with coordinate-descent tuning")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("LLAMA_BENCH", "GGUF"))
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks/generation"))
    parser.add_argument("--set", dest="settings", action="append", default=[], help="a field of the recipes")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time, when it runs alone")
    return parser.parse_args()


def build(name, weights, options):
    """Returns where the model is, and its package."""
    folder, source = options.folder.resolve() / name.replace("/", "-"), name
    folder.mkdir(parents=True, exist_ok=True)
    if name in language_models.SHAPES and not Path(source := str(folder / "model")).exists():
        language_models.save(name, source)
    recipe = {
        "name": "model",
        "model": {"huggingface": source},
        "generate": {"max_length": language_models.MAX_LENGTH, "max_sequences": MOST_SEQUENCES},
        "target": options.device,
        "precision": {"default": "bf16"} | ({"weights": weights} if weights else {}),
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    places = {"output": folder / f"{options.device}{weights}", "build_dir": folder / "build"}
    (package,) = buildtool.build(folder / "recipe.yaml", settings=options.settings, **places).packages
    return source, package.path


def logits_of_a_step(model, tokens):
    sequences = [model.sequence() for _ in tokens]
    for sequence, prompt in zip(sequences, tokens, strict=True):
        sequence.append(prompt[:-1])
    return model.step(sequences, tokens[:, -1])


def step_alone(model, tokens, device):
    step = GenerationBenchmark.of(model, {"sequences": len(tokens), "prompt": tokens.shape[1] - 1}).decoding_step()
    inputs = {
        name: torch.from_numpy(array).view(getattr(torch, dtype)).to(device)
        for name, (dtype, array) in step.tensors.items()
    }
    inputs["cache"].normal_()
    return step.entry, inputs


def seconds_between_tokens(model, tokens):
    """The last stream to start is read alone, and so runs the steps that all share."""
    *others, last = (model.stream(prompt[: -NEW_TOKENS // 2], 3 * NEW_TOKENS, stop=[]) for prompt in tokens)
    times = [time.perf_counter() for _ in zip(range(NEW_TOKENS + 1), last, strict=False)]
    del others, last
    return (times[-1] - times[0]) / NEW_TOKENS


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_ours(model, tokens, runs):
    def median(run):
        return statistics.median(run() for _ in range(runs))

    times, new = {"token": median(lambda: seconds_between_tokens(model, tokens))}, 2 * tokens.shape[1]
    if new <= 1024:
        prompts = tokens[:, :SHORT_PROMPT].tolist()
        times["generate"] = median(lambda: seconds_of(lambda: model.generate(prompts, new, stop=[]))) / new
    if len(tokens) == 1:
        times["prefill"] = median(lambda: seconds_of(lambda: model.sequence().append(tokens[0])))
    return times


def run_row(label, source, model, tokens, room, options):
    """Returns whether a result is wrong."""
    device, context = options.device, tokens.shape[1]
    exact, peer = (language_models.load(source, dtype, device) for dtype in (torch.float32, torch.bfloat16))
    expected, sample = language_models.next_logits(exact, tokens), tokens[:1, :128]  # bf16 is very slow on some CPUs
    limit = 3 * relative_error(language_models.next_logits(peer, sample), language_models.next_logits(exact, sample))
    limit += room
    errors = {"buildtool": relative_error(logits_of_a_step(model, tokens), expected)}
    entry, inputs = step_alone(model, tokens, device)
    calls = {"step": lambda: entry(**inputs)}
    if options.torch_compile:
        calls["torch.compile"], logits = language_models.torch_compile_step(peer, tokens)
        errors["torch.compile"] = relative_error(logits, expected)
    times = measure(calls, device, 1.0) | time_ours(
        model, tokens, 5 if device == "cuda" else 3 if context < 1000 else 1
    )
    if options.llama_cpp and len(tokens) == 1:
        peer_arguments = *options.llama_cpp, len(os.sched_getaffinity(0))
        start = context - NEW_TOKENS // 2
        times["llama.cpp token"] = language_models.llama_bench(*peer_arguments, new=NEW_TOKENS, context=start)
        if context <= 512:
            times["llama.cpp prefill"] = context * language_models.llama_bench(*peer_arguments, prompt=context)
    figures = ", ".join(f"{name} {1e3 * seconds:.3f}" for name, seconds in times.items())
    print(f"{label}: {figures}; error {errors['buildtool']:.1e} of {limit:.1e}", flush=True)
    if options.profile:
        print_kernels(entry, inputs)
    return sum(is_wrong(f"{label} with {name}", error, limit) for name, error in errors.items()) > 0


@torch.no_grad()
def main():
    options = parse_arguments()
    rows = [(text, *f"{text}:".split(":")[:4]) for text in options.rows]
    built = {key: build(*key, options) for key in dict.fromkeys((row[1], row[4]) for row in rows)}
    failed = False
    for label, name, sequences, context, weights in [] if options.build_only else rows:
        source, package = built[name, weights]
        model, generator = buildtool.load(package), torch.Generator().manual_seed(0)
        tokens = torch.randint(model.generation.vocabulary, (int(sequences), int(context)), generator=generator)
        failed |= run_row(label, source, model, tokens, room_for_quantisation(package), options)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
