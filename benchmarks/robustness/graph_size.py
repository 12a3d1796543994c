"""How a build's time grows with the size of its graph. The exponent should be near 1.

python benchmarks/robustness/graph_size.py [views] [steps] [layers]
"""

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.modules import compile_module


class Views(nn.Module):
    """Every reshape and transpose adds to one index."""

    sizes, width = (20, 80), 60

    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        for number in range(self.count):
            x = x.reshape(-1, 2 + number % 2, 60 // (2 + number % 2)).transpose(1, 2).reshape(-1, 60) + 1
        return x


class Steps(Views):
    """A Python loop that writes one column at a time."""

    sizes, width = (250, 1000), 1000

    def forward(self, x):
        y, h = torch.zeros_like(x), x[:, 0]
        for step in range(self.count):
            y[:, step] = h = 0.9 * h + x[:, step].sin()
        return y


class Layers(nn.Sequential):
    sizes, width = (100, 400), 32

    def __init__(self, count):
        super().__init__(*(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU()) for _ in range(count)))

    def forward(self, x):
        for layer in self:
            x = x + layer(x)  # without the residual, so deep a stack is chaotic
        return x


MODELS = {"views": Views, "steps": Steps, "layers": Layers}


def seconds(kind, count):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BUILDTOOL_CACHE_DIR"] = folder
        model, x, start = kind(count), torch.randn(3, kind.width), time.perf_counter()
        built = compile_module(model, Path(folder), {"x": ("float32", ["n", kind.width])}, {"n": 8})
        taken = time.perf_counter() - start
        torch.testing.assert_close(built.model(x)["output_0"], model(x), atol=1e-3, rtol=1e-3)
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    seconds(Layers, 1)  # for the imports
    for name in parser.parse_args().models:
        (few, many), kind = MODELS[name].sizes, MODELS[name]
        short, long = seconds(kind, few), seconds(kind, many)
        exponent = math.log(long / short, many / few)
        print(
            f"{name}: {short:.1f} s for {few}, {long:.1f} s for {many}; exponent {exponent:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
