"""Times single operators beside eager, and compares their results.

    python benchmarks/latency/single_operators.py [--device cuda] [--jobs N] [--tuned] [--profile] [PATTERN ...]

On a GPU, each side is replayed in a CUDA graph where it can be captured. The exit status is 1 if a row is wrong.
"""

import argparse
import contextlib
import fnmatch
import multiprocessing
import shutil
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from timing import measure, print_kernels, replayed
from torch.utils import _pytree

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
torch.manual_seed(0)  # so that each process makes the same layers
from operator_rows import ROWS, Integers  # noqa: E402
from support.modules import compile_module  # noqa: E402

from buildtool.loader import open_model  # noqa: E402

MOST_ERROR = 1e-3  # far over rounding, and far under a wrong result


def build(options, name):
    warnings.simplefilter("ignore")
    inputs = {
        key: (str(x.dtype).removeprefix("torch."), x.shape, (0, x.below - 1))
        if isinstance(x, Integers)
        else ("float32", x)
        for key, x in ROWS[name].inputs.items()
    }
    try:
        gradients = {"outputs": ["loss"], "loss": "loss", "wrt": ROWS[name].wrt} if ROWS[name].wrt else {}
        compile_module(
            ROWS[name], options.folder / name, inputs, target=options.device, timed=options.tuned, **gradients
        )
    except Exception as error:
        print(f"{name} failed to build: {error!r:.400}", flush=True)


def error_of(found, expected):
    """Among floats. Positions may differ where values tie."""
    found = {name: value for name, value in found.items() if name != "loss"}
    pairs = zip(map(torch.as_tensor, found.values()), _pytree.tree_leaves(expected), strict=True)
    pairs = [(a.to(b.device, torch.float64), b.double()) for a, b in pairs if b.is_floating_point() or len(found) == 1]
    return max((float((a - b).norm() / b.norm().clamp_min(1e-30)) for a, b in pairs), default=0)


def as_graph(call, count):
    """Of `count` calls. Neither side can be captured where the host waits for a size."""

    def several():
        for _ in range(count):
            call()

    stream = torch.cuda.current_stream()
    with contextlib.suppress(Exception):
        torch.cuda.set_sync_debug_mode("error")  # a failed capture would leave cuSOLVER unusable
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return replayed(several)
    torch.cuda.set_stream(stream)
    return several


@torch.no_grad()
def compare(options, name):
    """Our speed against eager, and whether the result is right."""
    row = ROWS[name].to(options.device)
    tensors = {key: x.to(options.device) for key, x in row.tensors().items()}
    model = open_model(options.folder / name / "library.so", options.folder / name / "archive.safetensors", "test")
    calls = {"ours": partial(model.context(), **tensors), "eager": partial(row.eager, **tensors)}
    if name == "resize-bytes" and options.device == "cuda":  # which eager has only for floats there
        calls["eager"] = lambda: row(tensors["x"].float()).round().byte()
    error = 0 if row.is_random else error_of(calls["ours"](), calls["eager"]())
    count = options.calls if options.device == "cuda" else 1
    calls = {side: as_graph(call, count) if options.device == "cuda" else call for side, call in calls.items()}
    ours, theirs = (took / count for took in measure(calls, options.device, options.seconds, settling=0.01).values())
    is_right = error < MOST_ERROR * (1 if all(x.dtype != torch.uint8 for x in tensors.values()) else 10)
    note = "" if is_right else f"  WRONG by {error:.1e}"
    print(f"{name:36} {ours * 1e3:9.4f} ms, eager {theirs * 1e3:9.4f} ms: {theirs / ours:6.2f}x{note}", flush=True)
    if theirs / ours < options.profile:
        print_kernels(model.entries["forward"], tensors)
    return theirs / ours, is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="builds at once; more than one disturbs tuning")
    parser.add_argument("--tuned", action="store_true", help="time the candidates, in place of the cost model's choice")
    parser.add_argument("--seconds", type=float, default=0.1, help="of timing, for each side of a row")
    parser.add_argument("--calls", type=int, default=10, help="in a CUDA graph, whose launch would hide a single one")
    parser.add_argument("--profile", type=float, default=0, metavar="RATIO", help="list the kernels of slower rows")
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks/operators"))
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--time-only", action="store_true", help="use the libraries that are in the folder")
    options = parser.parse_args()
    names = [name for name in ROWS if any(fnmatch.fnmatch(name, each) for each in options.patterns)]
    torch.backends.cudnn.allow_tf32 = False
    if not options.time_only:
        for name in names:
            shutil.rmtree(options.folder / name, ignore_errors=True)
        with ProcessPoolExecutor(
            options.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
        ) as pool:
            list(pool.map(partial(build, options), names))
    built = [name for name in names if (options.folder / name / "library.so").exists()]
    if options.build_only:
        return built != names
    results = {name: compare(options, name) for name in built}
    ratios = {name: ratio for name, (ratio, _) in results.items()}
    print("slowest:", ", ".join(f"{name} {ratios[name]:.2f}x" for name in sorted(ratios, key=ratios.get)[:10]))
    print(f"geometric mean of {len(ratios)} rows: {statistics.geometric_mean(ratios.values()):.2f}x")
    return not (built == names and all(is_right for _, is_right in results.values()))


if __name__ == "__main__":
    sys.exit(main())
