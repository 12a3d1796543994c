"""Calls GPU packages that run.py built at many sizes: beside eager, and then under NVIDIA's compute-sanitizer.

    python benchmarks/latency/sanitize.py .buildtool/benchmarks/cuda/*/*/dist/*-0.1.0

A dynamic package chooses among its kernels by size, so a few tuned sizes would leave some of them unrun.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import models
import torch
from checking import gate_limit, is_wrong, relative_error

import buildtool

BATCHES = (1, 2, 3, 5, 8, 13, 16, 23, 32, 47, 64)
LENGTHS = (1, 7, 77, 128, 33, 384, 200, 512, 128, 65, 130)


def inputs_at_each_size(package):
    batch, length = package.entries["forward"].inputs[0].shape[:2]
    sizes = zip(BATCHES, LENGTHS, strict=True) if package.dims else [(batch, length)]
    for batch, length in sizes:
        yield [x.cuda() for x in models.inputs(package.name, batch, length)]


def worst_error(package):
    torch.backends.cudnn.allow_tf32 = False
    exact = models.make(package.name).cuda()
    errors = [relative_error(package(*inputs)["output_0"], exact(*inputs)) for inputs in inputs_at_each_size(package)]
    return float(torch.tensor(errors).max())


def is_clean(path, tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    exact_bounds = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return not subprocess.run([*command, sys.executable, __file__, "--call-only", path], env=exact_bounds).returncode


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", nargs="+", type=Path)
    parser.add_argument("--tools", nargs="+", default=["memcheck"], help="of compute-sanitizer")
    parser.add_argument("--call-only", action="store_true", help="what the sanitizer runs")
    options = parser.parse_args()
    failed = False
    for path in options.packages:
        package = buildtool.load(path)
        if options.call_only:
            for inputs in inputs_at_each_size(package):
                package(*inputs)
            continue
        error, limit = worst_error(package), gate_limit(path)
        print(f"{path}: the worst error is {error:.1e}, and the gate allows {limit:.1e}", flush=True)
        failed |= is_wrong(path, error, limit)
        for tool in options.tools:
            clean = is_clean(path, tool)
            print(f"{path}: {tool} {'is clean' if clean else 'FAILED'}", flush=True)
            failed |= not clean
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
