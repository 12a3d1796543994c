"""Builds each architecture with a dynamic batch, and applies the accuracy gate at sizes that were not traced.

python benchmarks/architectures/sweep.py [--target sm_90] [--precision fp32 bf16 int8] [--seeds 3] [--jobs 2]
    [--shard 1/4] [--effort thorough] [--time] [NAME ...]

Each line gives the largest share of a limit that the library used, so a figure near 100% risks a false failure.
"""

import argparse
import itertools
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
sys.path.append(str(Path(__file__).parents[1]))

import torch
from latency.timing import measure
from models import ARCHITECTURES
from support.modules import compile_module, request_for

from buildtool.compiler.frontend.eager.examples import example_inputs
from buildtool.compiler.frontend.loading.weights import perturb
from buildtool.errors import Error
from buildtool.loader import open_model
from buildtool.package import accuracy

DIMS = {"batch": 4, "length": (2, 24)}
SECONDS = 2
warnings.simplefilter("ignore")


def made(name, seed=0):
    torch.manual_seed(seed)
    module, inputs = ARCHITECTURES[name]()
    perturb(module, seed)
    dims = {dim: limits for dim, limits in DIMS.items() if any(dim in spec[1] for spec in inputs.values())}
    return module.eval(), inputs, dims


def nearest_limit(verdict):
    shares = [
        (each["error"] / each["limit"], kind)
        for record in verdict["outputs"]
        for kind, each in {"pooled": record, **record.get("worst", {})}.items()
        if each["limit"]
    ]
    return "{:.0%} of the {} limit".format(*max(shares))


def matches(folder, target, effort, build):
    name, precision, seed = build
    label = f"{name}, {precision}, seed {seed}"
    try:
        module, inputs, dims = made(name, seed)
        library = compile_module(
            module, folder / f"{name}-{precision}-{seed}", inputs, dims, target=target, precision=precision
        )
        verdict = library.verdict(effort=effort)
        assert accuracy.passes(verdict), accuracy.explain_failure(verdict, precision)
    except Exception as error:
        print(f"{label}: {'REFUSED' if isinstance(error, Error) else 'FAILED'}: {error!r:.700}", flush=True)
        return False
    outcome = "matches" if verdict["verified"] else f"UNCHECKED ({verdict['note']})"
    print(f"{label}: {outcome}, at {nearest_limit(verdict)}", flush=True)
    return True


@torch.no_grad()
def is_faster(folder, name, precision):
    """Prints a row of Markdown: the median times at the largest sizes, untuned."""
    module, inputs, dims = made(name)
    tensors = example_inputs(request_for(inputs, dims).entries[0], {"batch": 4, "length": 24}, 0)
    built = folder / f"{name}-{precision}-0"
    model = open_model(built / "library.so", built / "archive.safetensors", "test")
    calls = {"ours": partial(model, **tensors), "eager": partial(module, **tensors)}
    ours, theirs = measure(calls, "cpu", SECONDS).values()
    print(f"| {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.1f} |", flush=True)
    return ours < theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), metavar="NAME", help=", ".join(ARCHITECTURES))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precision", nargs="+", default=["fp32"], choices=["fp32", "bf16", "fp16", "amp", "int8"])
    parser.add_argument("--seeds", type=int, default=1, help="how many sets of weights to try")
    parser.add_argument("--effort", default="default", choices=["default", "thorough"])
    parser.add_argument("--shard", default="1/1", metavar="K/N", help="only every Nth build, from the Kth")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--time", action="store_true", help="once all are built, time each beside eager")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    builds = list(itertools.product(options.names, options.precision, range(options.seeds)))[shard - 1 :: shards]
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            passed = list(pool.map(partial(matches, Path(folder), options.target, options.effort), builds))
        built = [build for build, good in zip(builds, passed, strict=True) if good and options.time]
        passed += [is_faster(Path(folder), name, precision) for name, precision, seed in built if seed == 0]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
