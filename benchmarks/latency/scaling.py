"""Times rows that run.py has built with each number of threads, up to the cores at hand.

python benchmarks/latency/scaling.py bert:fp32 bert:int8 --with buildtool onnxruntime
"""

import dataclasses

import models
import torch
from checking import relative_error
from contenders import CONTENDERS
from run import fails_the_gate, folder_of, parse_arguments, rows_of
from timing import measure


@torch.no_grad()
def main():
    options, failed = parse_arguments(), False
    for whole in rows_of(options):
        names = [name for name in options.contenders if whole.precision in CONTENDERS[name].precisions]
        model = models.make(whole.model)
        expected = model(*whole.inputs())
        for threads in (2**power for power in reversed(range(whole.threads.bit_length()))):
            row = dataclasses.replace(whole, threads=threads)
            torch.set_num_threads(threads)
            calls = {name: CONTENDERS[name].load(row, folder_of(options, name, row), model) for name in names}
            for name, call in calls.items():
                failed |= fails_the_gate(name, row, folder_of(options, name, row), relative_error(call(), expected))
            times = measure(calls, "cpu", options.seconds)
            figures = ", ".join(f"{name} {1e3 * seconds:.2f} ms" for name, seconds in times.items())
            print(f"{row.label}, {threads:2} threads: {figures}", flush=True)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
