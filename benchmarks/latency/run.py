"""Times buildtool beside its peers, taking turns in one process.

    python benchmarks/latency/run.py bert:fp32 resnet50:bf16:8 --with buildtool eager onnxruntime
    python benchmarks/latency/run.py bert:bf16:32 --device cuda --with buildtool aotinductor --jobs 4

A row is MODEL:PRECISION[:BATCH[:LENGTH]]. A time is the median latency of a call from Python; on a GPU the inputs are
on the device and each call is synchronised. Every output is compared with eager in float32, and the exit status
is 1 if one of ours is over the accuracy gate's limit.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import models
import torch
from checking import gate_limit, is_wrong, relative_error
from contenders import CONTENDERS, Buildtool, Row
from timing import measure, print_kernels, replayed


def build(name, row, folder):
    """Peers are built once. buildtool decides for itself what is current."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(CONTENDERS[name], Buildtool) or not (folder / "built").exists():
        torch.set_num_threads(row.threads)
        start = time.perf_counter()
        with torch.no_grad():
            CONTENDERS[name].build(row, folder)
        (folder / "built").touch()
        print(f"built {row.label} with {name} in {time.perf_counter() - start:.0f} s", flush=True)


def fails_the_gate(name, row, folder, error):
    """Peers have no gate, so their errors are only shown."""
    ours = CONTENDERS[name]
    return isinstance(ours, Buildtool) and is_wrong(f"{row.label} {name}", error, gate_limit(ours.package(row, folder)))


def device_bytes_in_use(device):
    if device != "cuda":
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def print_profile(row, folder, name):
    entry = CONTENDERS[name].open(row, folder).entries["forward"]
    print_kernels(entry, {port.name: x for port, x in zip(entry.inputs, row.inputs(), strict=True)})


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--with", dest="contenders", nargs="+", choices=CONTENDERS, default=["buildtool", "eager"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--target", help="for buildtool; the default is the device's most capable")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--jobs", type=int, default=1, help="builds at once; more than one disturbs tuning on a CPU")
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing, for each contender and row")
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks"))
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also print the first contender's time per kernel")
    parser.add_argument("--json", type=Path, help="append each row's results to this file")
    return parser.parse_args()


def rows_of(options):
    for text in options.rows:
        model, precision, *sizes = text.split(":")
        batch, length = [*map(int, sizes), *(1, 128)[len(sizes) :]]
        yield Row(model, precision, batch, length, options.device, options.threads, options.target or options.device)


def folder_of(options, name, row):
    label = f"{row.model}-{row.precision}" if name == "dynamic" else row.label
    return (
        options.folder.resolve()
        / row.target
        / label
        / {"captured": "buildtool", "openvino": "onnxruntime"}.get(name, name)
    )


@torch.no_grad()
def main():
    options = parse_arguments()
    rows = list(rows_of(options))
    folders = {
        (name, row): folder_of(options, name, row)
        for name in options.contenders
        for row in rows
        if row.precision in CONTENDERS[name].precisions
    }
    failed = False
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        distinct = {folder: key for key, folder in folders.items() if key[0] != "eager"}
        builds = {pool.submit(build, *key, folder): folder for folder, key in distinct.items()}
        for done in as_completed(builds):
            if done.exception():
                name, row = distinct[builds[done]]
                print(f"{row.label} failed to build with {name}: {done.exception()}", flush=True)
                folders = {key: folder for key, folder in folders.items() if folder != builds[done]}
                failed = True

    torch.set_num_threads(options.threads)
    torch.backends.cudnn.allow_tf32 = False
    make = functools.lru_cache(1)(models.make)
    if options.device == "cuda":  # a process's first graph takes memory, which is not the first contender's
        replayed(torch.zeros(1, device="cuda").neg_)()
    for row in [] if options.build_only else rows:
        model = make(row.model).to(row.device)
        expected = model(*row.inputs())
        calls, errors, memory = {}, {}, {}
        for name in (name for name, other in folders if other == row):
            before = device_bytes_in_use(row.device)
            calls[name] = CONTENDERS[name].load(row, folders[name, row], model)
            errors[name] = relative_error(calls[name](), expected)
            memory[name] = device_bytes_in_use(row.device) - before
            failed |= fails_the_gate(name, row, folders[name, row], errors[name])
        times = measure(calls, row.device, options.seconds)
        for name, seconds in times.items():
            ratio = seconds / next(iter(times.values()))
            held = f"  {memory[name] / 1e6:6.0f} MB" if row.device == "cuda" else ""
            figures = f"{1e3 * seconds:9.3f} ms {ratio:6.2f}x   error {errors[name]:.1e}{held}"
            print(f"{row.label:26} {name:16} {figures}", flush=True)
        if options.profile and (key := (options.contenders[0], row)) in folders:
            print_profile(row, folders[key], key[0])
        if options.json:
            with options.json.open("a") as results:
                print(json.dumps({"row": row.label, "seconds": times, "errors": errors, "bytes": memory}), file=results)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
