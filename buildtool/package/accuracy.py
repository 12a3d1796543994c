"""The accuracy gate's rule: how large an error may be, and what to say about one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from buildtool.targets import CpuTarget, Target

FLOOR = 1e-4
TIMES_EAGER = 3
WORTH_A_WARNING = 0.1
_MOST_WARNINGS = 5

Errors = dict[str, dict[str, float]]  # by entry, then by output


def is_fp32(precision: str, target: Target) -> bool:
    return precision == "fp32" or (precision == "tf32" and isinstance(target, CpuTarget))


def exceeds_floor(errors: Errors) -> bool:
    return any(error > FLOOR for outputs in errors.values() for error in outputs.values())


def limits(entries: list[dict[str, Any]], eager: Errors | None, tolerance: float | None) -> dict[str, Any]:
    """The manifest's `accuracy` before the gate has run. `eager` is None where eager's own error is unknown."""
    outputs = []
    for entry in entries:
        for output in entry["outputs"]:
            own = (eager or {}).get(entry["name"], {}).get(output["name"], math.inf)
            # Where eager itself overflows, three times its error would let anything through.
            default = None if eager is None else max(FLOOR, TIMES_EAGER * own) if math.isfinite(own) else FLOOR
            outputs.append(
                {
                    "entry": entry["name"],
                    "output": output["name"],
                    "error": None,
                    "eager_error": own if math.isfinite(own) else None,
                    "limit": default if tolerance is None else tolerance,
                }
            )
    return {"verified": False, "tolerance": tolerance, "outputs": outputs}


def judge(accuracy: dict[str, Any], errors: Errors) -> dict[str, Any]:
    outputs = [record | {"error": errors[record["entry"]][record["output"]]} for record in accuracy["outputs"]]
    return {"verified": not any(map(_fails, outputs)), "tolerance": accuracy["tolerance"], "outputs": outputs}


def _fails(record: dict[str, Any]) -> bool:
    return not math.isfinite(record["error"]) or (record["limit"] is not None and record["error"] > record["limit"])


def output_name(record: dict[str, Any]) -> str:
    return record["output"] if record["entry"] == "forward" else f"{record['entry']}: {record['output']}"


def error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.2e}"


def explain_failure(accuracy: dict[str, Any], precision: str) -> str:
    failed = [record for record in accuracy["outputs"] if _fails(record)]
    lines = []
    for record in failed:
        if math.isfinite(record["error"]):
            own = f" (eager's own is {record['eager_error']:.2e})" if record["eager_error"] is not None else ""
            lines.append(f"{output_name(record)}: the error is {record['error']:.2e}, over {record['limit']:.2e}{own}")
        else:
            lines.append(f"{output_name(record)}: its NaNs or infinities are not where eager fp32 has them")
    if precision == "fp16" and any(record["eager_error"] is None for record in failed):
        advice = "The model overflows fp16 in eager too; use bf16."
    elif accuracy["tolerance"] is not None:
        advice = "Use a higher precision, or raise verify.tolerance."
    else:
        advice = "Unless the model is random or badly conditioned, this is a fault in buildtool; please report it."
        advice += "\n`buildtool debug RECIPE` finds the first kernel that disagrees with eager."
    return "\n".join([*(f"  {line}" for line in lines), advice])


def warnings(accuracy: dict[str, Any], precision: str) -> Iterator[str]:
    poor = [each for each in accuracy["outputs"] if max(each["error"], each["eager_error"] or 0) > WORTH_A_WARNING]
    for record in poor[:_MOST_WARNINGS]:
        yield (
            f"{output_name(record)} is off by {record['error']:.2g} in {precision} (eager's own error is "
            f"{error_text(record['eager_error'])}); check its quality on real data, or use a higher precision"
        )
    if others := poor[_MOST_WARNINGS:]:
        yield f"so are {len(others)} more outputs, which `buildtool inspect` lists"
