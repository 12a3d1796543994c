"""Shows how a build grows at ten times the layers and ten times the weights, and times a build with nothing to do.

python benchmarks/robustness/growth.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = """
from torch import nn


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(256), nn.Linear(256, 256), nn.GELU())

    def forward(self, x):
        return x + super().forward(x)


def make(blocks, words):
    return nn.Sequential(nn.Embedding(words, 256), *(Block() for _ in range(blocks)))
"""
BUILD = ["-m", "buildtool", "build", "recipe.yaml"]


def run(folder, arguments):
    """The seconds that Python takes over these arguments, and the bytes of the largest process."""
    start, environment = time.perf_counter(), os.environ | {"BUILDTOOL_CACHE_DIR": str(folder / "cache")}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit((folder / "log").read_text())
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def measure(folder, blocks, words):
    recipe = {
        "name": "blocks",
        "model": {"python": "model.py:make", "args": {"blocks": blocks, "words": words}},
        "inputs": {"input": {"dtype": "int64", "shape": [16], "range": [0, words - 1]}},
        "autotune": "off",
    }
    (folder / "model.py").write_text(MODEL)
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    seconds, largest = run(folder, BUILD)
    size = sum(path.lstat().st_size for path in (folder / "dist").rglob("*"))
    pairs = [(run(folder, BUILD)[0], run(folder, ["-c", "import torch"])[0]) for _ in range(5)]
    again, importing = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{blocks} blocks, {size / 2**20:,.0f} MiB: {seconds:.1f} s, largest process {largest / 2**30:.1f} GiB; "
        f"again {again:.2f} s, importing torch {importing:.2f} s",
        flush=True,
    )


def main():
    for blocks, words in (30, 100_000), (300, 100_000), (30, 1_070_000):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), blocks, words)


if __name__ == "__main__":
    main()
