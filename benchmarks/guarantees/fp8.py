"""Times a 4096 x 4096 linear layer at 3,072 rows in fp8, quantisation included, beside bf16. Needs an NVIDIA GPU.

python benchmarks/guarantees/fp8.py [--build-only]
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "latency"))

import torch
from checking import gate_limit, is_wrong, relative_error
from timing import measure

import buildtool

ROWS, WIDTH = 3072, 4096
FOLDER = Path(".buildtool/benchmarks/fp8")


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)


def built(precision):
    recipe = {
        "name": precision,
        "model": {"python": f"{Path(__file__).resolve()}:layer"},
        "inputs": {"input": {"dtype": "bfloat16", "shape": [ROWS, WIDTH]}},
        "precision": precision,
        "target": "cuda",
        "autotune": {"effort": "exhaustive", "top_k": 12},
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{precision}.yaml").write_text(json.dumps(recipe))
    (package,) = buildtool.build(
        FOLDER / f"{precision}.yaml", output=FOLDER / "dist", build_dir=FOLDER / "build"
    ).packages
    return package.path


@torch.no_grad()
def main():
    packages = {precision: built(precision) for precision in ("bf16", "fp8")}
    if "--build-only" in sys.argv:
        return False
    models = {precision: buildtool.load(path) for precision, path in packages.items()}
    eager, x = layer().cuda(), torch.randn(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")
    calls = {name: lambda model=model: model(x)["output_0"] for name, model in models.items()}
    times = measure(calls | {"eager bf16": lambda: eager(x)}, "cuda", 1.0)
    for name, seconds in times.items():
        print(f"{name:12} {1e6 * seconds:7.1f} us, {times['bf16'] / seconds:.2f}x as fast as bf16")
    expected, failed = eager.float()(x.float()), False
    for name, model in models.items():
        kernels = ", ".join(f"{1e6 * seconds:.1f}" for _, seconds in model.entries["forward"].profile(x))
        error = relative_error(calls[name](), expected)
        print(f"{name}: error {error:.1e}; kernels take {kernels} us")
        failed |= is_wrong(name, error, gate_limit(packages[name]))
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
