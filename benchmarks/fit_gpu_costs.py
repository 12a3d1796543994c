"""Fits the GPU cost model for products to the timings in a tuning cache, and says how well it then ranks.

    python benchmarks/fit_gpu_costs.py ~/.cache/buildtool/buildtool-1/tuning .buildtool/*/lower/main.json

Build some models with `autotune: exhaustive` first. Needs SciPy. Every third kernel is held out of a first fit, to
judge it; the constants that are printed come from all of them.
"""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from buildtool.compiler.backends.gpu.product_model import Costs, ProductModel
from buildtool.compiler.ir import serialise
from buildtool.compiler.ir.kernel import Contraction
from buildtool.targets import TARGETS

CYCLES_PER_SECOND = 1.75e9
START = np.array(dataclasses.astuple(Costs()))


def read_trials(cache, programs):
    kernels = {}
    for path in programs:
        program = serialise.loads(Path(path).read_text())
        kernels |= {name: (kernel, TARGETS[program.target]) for kernel, name in program.kernel_names.items()}
    for path in sorted(Path(cache).glob("*.json")):
        record = json.loads(path.read_text())
        kernel, target = kernels.get(record["kernel"], (None, None))
        if kernel and isinstance(kernel.body, Contraction):
            settings, seconds = zip(*record["seconds"], strict=True)
            model = ProductModel(kernel, kernel.body, record["sizes"], target)
            yield record["kernel"], model, settings, np.array(seconds) * CYCLES_PER_SECOND


def predictions(trial, costs):
    _, model, settings, _ = trial
    return np.array([model.cost(each, costs) for each in settings])


def fit(trials):
    def residuals(logarithms):
        costs, parts = Costs(*START * np.exp(logarithms)), [0.15 * logarithms]
        for trial in trials:
            # Only the order within a trial matters, and most among its fast candidates.
            misses, weights = np.log(predictions(trial, costs) / trial[3]), trial[3].min() / trial[3]
            parts.append((misses - 0.8 * np.average(misses, weights=weights)) * weights)
        return np.concatenate(parts)

    return Costs(*START * np.exp(least_squares(residuals, np.zeros_like(START), diff_step=1e-2, max_nfev=25).x))


def judge(label, trials, costs):
    orders = [trial[3][np.argsort(predictions(trial, costs))] / trial[3].min() for trial in trials]
    first, within = [order[0] for order in orders], np.mean([order[:10].min() <= 1.05 for order in orders])
    print(f"{label}: first choice {np.mean(first):.3f} of the best, worst {max(first):.2f}", end="; ")
    print(f"top 10 within 5%: {within:.0%}")


def main():
    trials = list(read_trials(sys.argv[1], sys.argv[2:]))
    held_out = set(sorted({trial[0] for trial in trials})[::3])
    judge(f"as shipped, {len(trials)} trials", trials, Costs())
    judge("held out", [t for t in trials if t[0] in held_out], fit([t for t in trials if t[0] not in held_out]))
    judge("refitted", trials, costs := fit(trials))
    for name, value in dataclasses.asdict(costs).items():
        print(f"    {name}: float = {float(f'{value:.3g}'):g}")


if __name__ == "__main__":
    main()
