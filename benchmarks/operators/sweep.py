"""Runs PyTorch's own operator samples through real compiled libraries, and compares them with eager.

    python benchmarks/operators/sweep.py results.json [--dtype int64] [--target sm_90] [--samples 8] [NAME ...]

The results file is kept up to date, and a sample that has passed there is not run again.
"""

import argparse
import json
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import torch
from operators.samples import left_out_because, operators, run_samples, samples_of, verdict

_BATCH = 48  # samples in one library


def sweep(options):
    path = options.results
    results = json.loads(path.read_text()) if path.exists() else {}
    dtype = getattr(torch, options.dtype)
    chosen = [op for op in operators(dtype) if not options.names or op.full_name in options.names]
    pending, deadline = [], time.monotonic() + options.minutes * 60

    def flush():
        for sample, outcome in run_samples(pending, options.target).items():
            results[sample.op.full_name]["outcomes"][str(sample.number)] = outcome
            if outcome[0] in ("wrong", "error"):
                print(f"{sample.op.full_name}[{sample.number}] {outcome[0]}: {outcome[1][:300]}", flush=True)
        pending.clear()
        path.write_text(json.dumps(results, indent=1, sort_keys=True))

    for op in chosen[options.start :: options.every]:
        if time.monotonic() > deadline:
            break
        if reason := left_out_because(op):
            results[op.full_name] = {"left_out": reason}
            continue
        samples = samples_of(op, dtype)
        record = results.setdefault(op.full_name, {"outcomes": {}})
        record["samples"] = len(samples)
        settled = () if options.again else ("passed", "not exported", "not run")
        if options.keep_refused and verdict(record) == "refused":
            continue
        for sample in samples[: options.samples]:
            if record["outcomes"].get(str(sample.number), [""])[0] not in settled:
                pending.append(sample)
            if len(pending) == _BATCH:
                flush()
    flush()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", help="operators, as op_db names them; by default all")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--target", default="cpu", help="a GPU target runs in Triton's interpreter if there is no GPU")
    parser.add_argument("--samples", type=int, help="at most this many of each operator's, in a seeded order")
    parser.add_argument("--start", type=int, default=0, help="with --every, picks a slice of the operators")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no operator after this long")
    parser.add_argument("--again", action="store_true", help="also run the samples that have passed")
    parser.add_argument("--keep-refused", action="store_true", help="skip the operators that have been refused")
    warnings.simplefilter("ignore")
    verdicts = Counter(verdict(record) for record in sweep(parser.parse_intermixed_args()).values())
    print(", ".join(f"{count} {name}" for name, count in verdicts.most_common()))
    return int(bool(verdicts["wrong"] or verdicts["error"]))


if __name__ == "__main__":
    sys.exit(main())
