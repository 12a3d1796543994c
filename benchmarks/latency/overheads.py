"""What a CPU package costs besides its arithmetic, beside ONNX Runtime: starting, a tiny call, and spare threads.

    python benchmarks/latency/run.py bert:fp32 --with buildtool onnxruntime --build-only
    python benchmarks/latency/overheads.py

Starting is the best of five new processes, with a warm page cache, up to the first BERT-base result.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from timing import measure

import buildtool

BERT = Path(".buildtool/benchmarks/cpu/bert-fp32-b1-s128")
CORES = len(os.sched_getaffinity(0))
FEED = "import numpy as np; feed = dict.fromkeys(['input_ids', 'attention_mask'], np.ones((1, 128), np.int64))"
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
FIRST_CALLS = {
    "buildtool": f"import buildtool; buildtool.load('{BERT}/buildtool/dist/bert-0.1.0')(**feed)",
    "onnxruntime": "import onnxruntime as ort; ort.disable_telemetry_events(); "
    f"ort.InferenceSession('{BERT}/onnxruntime/model.onnx').run(None, feed)",
}


def starting():
    runs = {name: [] for name in FIRST_CALLS}
    for _ in range(5):
        for name, call in FIRST_CALLS.items():
            start = time.monotonic()  # one clock for every process
            script = f"{FEED}; {call}; import time; print(time.monotonic()); {PEAK}"
            end, peak = subprocess.check_output([sys.executable, "-c", script]).split()
            runs[name].append((float(end) - start, int(peak) * 1024 / 1e6))
    for name, (seconds, peak) in zip(runs, map(min, runs.values()), strict=True):
        print(f"start to first result, {name}: {seconds:.2f} s, {peak:.0f} MB")


def tiny():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)).eval()


def tiny_call(folder):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    recipe = {
        "name": "tiny",
        "model": {"python": f"{Path(__file__).resolve()}:tiny"},
        "inputs": {"input": {"dtype": "float32", "shape": [1, 4]}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    (package,) = buildtool.build(folder / "recipe.yaml", output=folder, build_dir=folder / "build").packages
    torch.onnx.export(tiny(), (torch.ones(1, 4),), folder / "tiny.onnx", verbose=False)
    ours, theirs = buildtool.load(package.path), onnxruntime.InferenceSession(folder / "tiny.onnx")
    x = np.ones((1, 4), np.float32)
    for name, call in {"buildtool": lambda: ours(x), "onnxruntime": lambda: theirs.run(None, {"input": x})}.items():
        print(f"a tiny call, {name}: {min(timeit.repeat(call, number=10_000, repeat=5)) * 100:.1f} us")


def spare_threads():
    ids = np.ones((1, 128), np.int64)
    models = {n: buildtool.load(BERT / "buildtool/dist/bert-0.1.0", threads=n) for n in (CORES, 2 * CORES, 8 * CORES)}
    times = measure({count: lambda model=model: model(ids, ids) for count, model in models.items()}, "cpu", 2.0)
    for count, seconds in times.items():
        print(f"{count} threads on {CORES} cores: {seconds / times[CORES]:.2f}x the time")


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    starting()
    with tempfile.TemporaryDirectory() as scratch:
        tiny_call(Path(scratch))
    spare_threads()
