"""The long versions of the runtime's checks in tests/runtime.

    python benchmarks/robustness/run.py [--scale 0.1] [sanitizers] [libfuzzer] [atheris] [reloading] [large-archive]

GPU packages run on the stand-in driver. `libfuzzer` needs clang, `atheris` the package of that name, and
`large-archive` 5 GB of temporary space.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from buildtool import archive
from buildtool.errors import Error

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from runtime import toy
from runtime.sanitized import Checks

SANITIZED_RUNS = (
    ("address", ("cpu", "gpu"), "threads", 100_000),
    ("thread", ("cpu", "gpu"), "threads", 100_000),
    ("address", ("cpu", "gpu"), "cycles", 1_000),
    ("address", ("cpu", "gpu"), "fuzzing", 100_000),
    ("thread", ("cpu",), "pool", 100_000),
)


def sanitizers(folder: Path, scale: float) -> None:
    builds = {name: Checks(folder / name, name, optimisation="-O1") for name in ("address", "thread")}
    for sanitizer, devices, check, count in SANITIZED_RUNS:
        for device in devices:
            result = builds[sanitizer].run(device, check, int(count * scale), timeout=3600)
            require(result.returncode == 0, result.stderr)
            print(f"{check}, {device}, {sanitizer} sanitizer: {result.stdout.strip()}")


def libfuzzer(folder: Path, scale: float) -> None:
    build = Checks(folder, "fuzzer", cc="clang", optimisation="-O1")
    environment = {**os.environ, "TOY_WEIGHTS": str(build.weights[0]), "ASAN_OPTIONS": "detect_leaks=0"}
    for device in ("cpu", "gpu"):
        options = [f"-max_total_time={max(1, round(60 * scale))}", "-max_len=128", "-len_control=0", "-seed=1"]
        result = subprocess.run([build.program(device), *options], env=environment, capture_output=True, text=True)
        require(result.returncode == 0, result.stderr[-4000:])
        print(f"libFuzzer, {device}: {result.stderr.splitlines()[-1]}")


def atheris(folder: Path, scale: float) -> None:
    corpus = shutil.copytree(
        Path(__file__).parents[2] / "recipes", folder / "corpus", ignore=shutil.ignore_patterns("*.py*", "__*")
    )
    command = [sys.executable, Path(__file__).with_name("fuzz_recipes.py"), corpus, "-seed=1", "-timeout=10"]
    result = subprocess.run(
        [*command, f"-max_total_time={round(120 * scale)}"], cwd=folder, capture_output=True, text=True
    )
    require(result.returncode == 0, result.stdout[-4000:] + result.stderr[-1000:])
    print(f"atheris: {result.stderr.splitlines()[-1]}")


def reloading(folder: Path, scale: float) -> None:
    package = toy.Builder(folder, ("-O2",)).package(folder)
    case, cycles = toy.inputs(100), int(1000 * scale)

    def resident_after(count: int) -> int:
        for _ in range(count):
            require((package.open()(**case)["y"] == toy.expected(**case)).all(), "a wrong answer")
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    warm = resident_after(100)
    growth = resident_after(cycles) - warm
    print(f"{cycles} loads, calls and unloads from Python: resident memory grew by {growth // 1024} KiB")
    require(growth < 2**20, "memory is leaking")


def large_archive(folder: Path, scale: float) -> None:
    layout = archive.plan_layout([archive.TensorSpec("filler", "uint8", (2**32 + 12345,)), *toy.SPECS])
    package = toy.Builder(folder, ("-O2",)).package(folder, layout=layout)
    case = toy.inputs(10)
    archive.check(package.weights)
    start = time.perf_counter()
    model = package.open(check_weights=True)
    seconds = time.perf_counter() - start
    require(np.array_equal(model(**case)["y"], toy.expected(**case)), "a wrong answer")

    with package.weights.open("r+b") as file:
        file.seek(layout.data_offset + 2**32)
        file.write(b"\1")
    try:
        package.open(check_weights=True)
    except Error:
        print(f"an archive of {layout.file_bytes} bytes: checked in {seconds:.1f} s, and refused once damaged")
    else:
        require(False, "damage beyond 4 GiB went unnoticed")


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


def main() -> None:
    runs = {run.__name__.replace("_", "-"): run for run in (sanitizers, libfuzzer, atheris, reloading, large_archive)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="RUN", help="default: all of them")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every count and duration")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(runs):
        parser.error(f"there is no run named {min(unknown)}")
    for name in arguments.names or runs:
        with tempfile.TemporaryDirectory() as folder:
            runs[name](Path(folder), arguments.scale)


if __name__ == "__main__":
    main()
