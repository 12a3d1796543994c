"""The time, memory and disk of a cold build from a large random checkpoint.

    python benchmarks/quantisation/large_build.py llama-8b [--set precision.weights=int4] [--set target=cuda]

Memory is the most anonymous memory of the build's processes together. Disk counts a linked file once.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "latency"))
import language_models


def anonymous_bytes(root):
    total = 0
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if root in (int(pid), *ancestors(pid)):
                total += 1024 * int(status(pid).get("RssAnon", "0").split()[0])
    return total


def status(pid):
    return dict(line.split(":", 1) for line in Path("/proc", str(pid), "status").read_text().splitlines())


def ancestors(pid):
    while pid := int(status(pid)["PPid"]):
        yield pid


def disk_bytes(*folders):
    sizes = {}
    for parent, _, names in (entry for folder in folders for entry in os.walk(folder)):
        with contextlib.suppress(OSError):
            sizes |= {(found := os.lstat(Path(parent, name))).st_ino: 512 * found.st_blocks for name in names}
    return sum(sizes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=language_models.SHAPES)
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks/generation"))
    parser.add_argument("--set", dest="settings", action="append", default=[], help="a field of the recipe")
    options = parser.parse_args()
    folder = options.folder.resolve() / options.shape
    if not (folder / "model").exists():
        language_models.save(options.shape, folder / "model")
    made = build_folder, output = folder / "build", folder / "dist"
    for each in made:
        shutil.rmtree(each, ignore_errors=True)
    recipe = {"name": "model", "model": {"huggingface": "model"}, "generate": {}, "precision": {"default": "bf16"}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "buildtool", "build", folder / "recipe.yaml", "-o", output]
    command += ["--build-dir", build_folder, *(f"--set={setting}" for setting in options.settings)]
    start, memory, disk = time.monotonic(), 0, 0
    with subprocess.Popen(command) as build:
        while build.poll() is None:
            memory, disk = max(memory, anonymous_bytes(build.pid)), max(disk, disk_bytes(*made))
            time.sleep(0.25)
    package = disk_bytes(output)
    print(f"{time.monotonic() - start:.0f} s, {memory / 1e9:.2f} GB of memory; the package has {package / 1e9:.2f} GB")
    print(f"disk beyond the checkpoint: {disk / max(package, 1):.2f} times the package")
    return build.returncode


if __name__ == "__main__":
    raise SystemExit(main())
