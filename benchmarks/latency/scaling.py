"""Times rows that run.py has built with each number of threads, up to the cores at hand.

python benchmarks/latency/scaling.py bert:fp32 bert:int8 --with buildtool onnxruntime
"""

import dataclasses

import models
import torch
from contenders import CONTENDERS
from run import folder_of, parse_arguments, rows_of
from timing import measure


@torch.no_grad()
def main():
    options = parse_arguments()
    for whole in rows_of(options):
        names = [name for name in options.contenders if whole.precision in CONTENDERS[name].precisions]
        model = models.make(whole.model) if "eager" in names else None
        for threads in (2**power for power in reversed(range(whole.threads.bit_length()))):
            row = dataclasses.replace(whole, threads=threads)
            torch.set_num_threads(threads)
            calls = {name: CONTENDERS[name].load(row, folder_of(options, name, row), model) for name in names}
            times = measure(calls, "cpu", options.seconds)
            figures = ", ".join(f"{name} {1e3 * seconds:.2f} ms" for name, seconds in times.items())
            print(f"{row.label}, {threads:2} threads: {figures}", flush=True)


if __name__ == "__main__":
    main()
