"""Builds each architecture with a dynamic batch, and applies the accuracy gate at sizes that were not traced.

python benchmarks/architectures/sweep.py [--target sm_90] [--jobs 2] [--time] [NAME ...]
"""

import argparse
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

from buildtool.compiler.frontend.examples import generated_inputs
from buildtool.compiler.frontend.tensors import to_torch
from buildtool.compiler.frontend.weights import perturb
from buildtool.errors import Error
from buildtool.loader import open_model

DIMS = {"batch": 4, "length": (2, 24)}
SECONDS = 2
warnings.simplefilter("ignore")


def made(name):
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    perturb(module)
    dims = {dim: limits for dim, limits in DIMS.items() if any(dim in spec[1] for spec in inputs.values())}
    return module.eval(), inputs, dims


def matches(folder, target, name):
    try:
        module, inputs, dims = made(name)
        compile_module(module, folder / name, inputs, dims, target=target).assert_matches_eager()
    except Exception as error:
        print(f"{name}: {'REFUSED' if isinstance(error, Error) else 'FAILED'}: {error!r:.700}", flush=True)
        return False
    print(f"{name}: matches", flush=True)
    return True


@torch.no_grad()
def is_faster(folder, name):
    """Prints a row of Markdown: the median times at the largest sizes, untuned."""
    module, inputs, dims = made(name)
    generated = generated_inputs(request_for(inputs, dims).entries[0], {"batch": 4, "length": 24}, 0)
    tensors = {key: to_torch(item.tensor()) for key, item in generated.items()}
    model = open_model(folder / name / "library.so", folder / name / "archive.safetensors", "test")
    calls = {"ours": partial(model, **tensors), "eager": partial(module, **tensors)}
    ours, theirs = measure(calls, "cpu", SECONDS).values()
    print(f"| {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.1f} |", flush=True)
    return ours < theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), metavar="NAME", help=", ".join(ARCHITECTURES))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--time", action="store_true", help="once all are built, time each beside eager")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            passed = list(pool.map(partial(matches, Path(folder), options.target), options.names))
        built = [name for name, good in zip(options.names, passed, strict=True) if good and options.time]
        passed += [is_faster(Path(folder), name) for name in built]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
