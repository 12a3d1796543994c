"""Builds each architecture with a dynamic batch, and applies the accuracy gate at sizes that were not traced.

python benchmarks/architectures/sweep.py [--target sm_90] [--time] [NAME ...]
"""

import argparse
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import torch
from models import ARCHITECTURES
from support.modules import compile_module

from buildtool.compiler.frontend.eager import to_torch
from buildtool.compiler.frontend.examples import generated_inputs
from buildtool.compiler.frontend.weights import perturb
from buildtool.errors import Error

DIMS = {"batch": 6, "length": (2, 24)}


def timings(compiled):
    generated = generated_inputs(compiled.request.entries[0], {"batch": 6, "length": 24}, 0)
    inputs = {name: to_torch(item.tensor()) for name, item in generated.items()}
    with torch.no_grad():
        ours, theirs = (
            min(timeit.repeat(lambda run=run: run(**inputs), number=1, repeat=8))
            for run in (compiled.model, compiled.module)
        )
    return f", {ours * 1e3:.2f} ms against eager's {theirs * 1e3:.2f} ms"


def outcome(name, options):
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    perturb(module)
    dims = {dim: limits for dim, limits in DIMS.items() if any(dim in spec[1] for spec in inputs.values())}
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_module(module, Path(folder), inputs, dims, target=options.target, timed=options.time)
        compiled.assert_matches_eager()
        return f"matches, {len(compiled.program.entries[0].launches)} launches" + (
            timings(compiled) if options.time else ""
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--time", action="store_true", help="tune, and time each beside eager")
    options, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    for name in options.names or ARCHITECTURES:
        start = time.monotonic()
        try:
            text = outcome(name, options)
        except Exception as error:
            failures += 1
            text = f"{'REFUSED' if isinstance(error, Error) else 'FAILED'}: {type(error).__name__}: {str(error)[:700]}"
        print(f"{name} ({time.monotonic() - start:.0f} s): {text}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
