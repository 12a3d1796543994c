"""Times what a call from Python adds to replaying the same package in a CUDA graph and waiting for it.

    python benchmarks/latency/gpu_call.py bert:bf16

It uses the package that run.py built for that row.
"""

import argparse
from pathlib import Path

import torch
from contenders import CONTENDERS, Row
from timing import measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row", help="MODEL:PRECISION")
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks"))
    options = parser.parse_args()

    row = Row(*options.row.split(":"), 1, 128, "cuda", 1, "cuda")
    folder = options.folder / row.target / row.label / "buildtool"
    call, replay = (CONTENDERS[name].load(row, folder, None) for name in ("buildtool", "captured"))
    # A call waits for its own results, so only the replay is given a synchronisation.
    times = measure({"call": call, "replay": lambda: (replay(), torch.cuda.synchronize())}, "cpu", 1.0)
    print(", ".join(f"{name} {1e6 * seconds:.1f} us" for name, seconds in times.items()))


if __name__ == "__main__":
    main()
