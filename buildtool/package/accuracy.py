"""The accuracy gate's rule: how large an error may be, and what to say about one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from buildtool.formats.generation import GENERATE
from buildtool.package.manifest import without_generator
from buildtool.targets import CpuTarget, Target

FLOOR = 1e-4
TIMES_EAGER = 3
WORTH_A_WARNING = 0.1
_WORRYING_DIVERGENCE = 0.25  # a little more than plain 4-bit rounding costs the smallest models
TOO_WIDE = 0.5  # zeros have an error of 1
# The worst of many errors is noisier than the pooled error. For each kind: the multiple of eager's worst, and that of
# the limit on a typical row, of which the larger is allowed.
_WORST = {"case": (4, 1), "row": (5, 2), "element": (5, 5)}
# Where eager has mismatches that no near tie explains, their number is a matter of chance. To a lesser degree, so it
# is where there are many near ties.
_BY_CHANCE, _CLOSE_FOR_A_MISMATCH = 12, 100
_MOST_WARNINGS = 5

Errors = dict[str, dict[str, float]]  # by entry, then by output
Details = dict[str, dict[str, dict[str, Any]]]  # likewise; `reference.measures.Measures` describes them


def is_fp32(precision: str, target: Target) -> bool:
    return precision == "fp32" or (precision == "tf32" and isinstance(target, CpuTarget))


def gated_entries(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """The generator's entries are checked together, through the generator."""
    generating = [{"name": GENERATE, "outputs": [{"name": "logits"}]}] if "generation" in manifest else []
    return [*without_generator(manifest)["entries"], *generating]


def limits(
    entries: list[dict[str, Any]],
    eager: Errors | None,
    tolerance: float | None,
    details: Details | None = None,
    unchecked: Sequence[str] = (),
) -> dict[str, Any]:
    """The manifest's `accuracy` before the gate has run. `eager` is None where eager's own error is unknown."""
    outputs = []
    for entry in entries:
        of_entry = (details or {}).get(entry["name"], {})
        for name in dict.fromkeys([*(output["name"] for output in entry["outputs"]), *of_entry]):
            own = (eager or {}).get(entry["name"], {}).get(name, math.inf)
            record = {"entry": entry["name"], "output": name, "error": None}
            record |= {"eager_error": own if math.isfinite(own) else None, "limit": tolerance}
            if eager is not None:
                record |= _limits_of(name, own, of_entry.get(name, {}), tolerance)
            outputs.append(record)
    too_wide = [f"{output_name(each)} (its limit is {each['limit']:.2g})" for each in outputs if _is_too_wide(each)]
    listed = {"unchecked": [*unchecked, *too_wide]} if unchecked or too_wide else {}
    return {"verified": False, "tolerance": tolerance, "outputs": outputs, **listed}


def _limits_of(name: str, own: float, details: dict[str, Any], tolerance: float | None) -> dict[str, Any]:
    # Where eager itself overflows, three times its error would let anything through.
    own = own if math.isfinite(own) else 0
    limit = max(FLOOR, math.hypot(TIMES_EAGER * own, details.get("slack", 0))) if tolerance is None else tolerance
    if "mismatches" in details and tolerance is None:
        counts = {kind: details[kind] and TIMES_EAGER * details[kind] + _BY_CHANCE for kind in ("mismatches", "gross")}
        counts["mismatches"] += math.ceil(details["close"] / _CLOSE_FOR_A_MISMATCH)
        is_firm = details["firm"] > max(2 * counts["mismatches"], details["nonzero"] / 10) or not details["nonzero"]
        if is_firm or limit <= TOO_WIDE:
            return {"limit": limit, "worst": {kind: {"limit": most} for kind, most in counts.items()}}
    # One activation that lands on the other side of a ReLU changes a whole row of a gradient.
    if "typical" not in details or name.startswith("grad."):
        return {"limit": limit}
    usual = max(FLOOR, TIMES_EAGER * (details["typical"] if details["slack"] else own), tolerance or 0)
    worst = {kind: max(times * details[kind], least * usual) for kind, (times, least) in _WORST.items()}
    return {"limit": limit, "worst": {kind: {"limit": most} for kind, most in worst.items() if math.isfinite(most)}}


def _is_too_wide(record: dict[str, Any]) -> bool:
    """Booleans and integers that must match exactly need no narrow limit on their pooled error."""
    return (record["limit"] or 0) > TOO_WIDE and "mismatches" not in record.get("worst", ())


def judge(accuracy: dict[str, Any], errors: Errors, details: Details | None = None) -> dict[str, Any]:
    """`verified` needs more than `passes`: that nothing was left unchecked."""
    outputs = []
    for record in accuracy["outputs"]:
        record = record | {"error": errors[record["entry"]][record["output"]]}
        found = details[record["entry"]][record["output"]] if details else {"at": {}}
        if "worst" in record:
            record["worst"] = {
                kind: {"limit": each["limit"], "error": found.get(kind, 0), "at": found["at"].get(kind)}
                for kind, each in record["worst"].items()
            }
        outputs.append(record | ({"at": found["at"]["error"]} if "error" in found["at"] else {}))
    judged = {key: value for key, value in accuracy.items() if key != "note"} | {"outputs": outputs}
    judged["verified"] = passes(judged) and not judged.get("unchecked")
    if unchecked := judged.get("unchecked"):
        judged["note"] = f"the gate could not check {_some(unchecked)}"
    return judged


def passes(accuracy: dict[str, Any]) -> bool:
    """The gate has run, and found nothing over a limit."""
    return all(record["error"] is not None and not any(_faults(record)) for record in accuracy["outputs"])


def _faults(record: dict[str, Any]) -> Iterator[str]:
    if not math.isfinite(record["error"]):
        yield "its NaNs or infinities are not where eager fp32 has them" + (
            f", in {at}" if (at := record.get("at")) else ""
        )
        return
    if record["limit"] is not None and record["error"] > record["limit"]:
        own = f" (eager's own is {record['eager_error']:.2e})" if record["eager_error"] is not None else ""
        yield f"the error is {record['error']:.2e}, over {record['limit']:.2e}{own}"
    for kind, each in record.get("worst", {}).items():
        error, limit = each.get("error", 0), each["limit"]
        if error <= limit:
            continue
        if kind in ("mismatches", "gross"):
            where = "there is no near tie" if kind == "mismatches" else "every comparison is far from a tie"
            yield f"{error} of its values differ where {where}, and {limit} may; most are in {each['at']}"
        else:
            yield f"the worst {kind} is off by {error:.2e}, over {limit:.2e}, in {each['at']}"


def _some(items: Sequence[str]) -> str:
    others = len(items) - _MOST_WARNINGS
    return "; ".join(items[:_MOST_WARNINGS]) + (f"; and {others} more, which the manifest lists" if others > 0 else "")


def output_name(record: dict[str, Any]) -> str:
    return record["output"] if record["entry"] == "forward" else f"{record['entry']}: {record['output']}"


def error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.2e}"


def cost_text(quantisation: dict[str, Any]) -> str:
    if "kl_divergence" in quantisation:
        return "a KL divergence of {kl_divergence:.2g}, and a top-1 agreement of {top1_agreement:.0%}".format(
            **quantisation
        )
    return ", ".join(f"an error of {error_text(x['error'])} in {output_name(x)}" for x in quantisation["outputs"])


def explain_failure(accuracy: dict[str, Any], precision: str, drift: str | None = None) -> str:
    failed = [record for record in accuracy["outputs"] if any(_faults(record))]
    lines = [f"{output_name(record)}: {fault}" for record in failed for fault in _faults(record)]
    if drift:
        advice = f"Eager's own error does not count, because {drift}.\n"
        advice += "Keep what a call changes in a buffer, and take random numbers only from torch."
    elif precision == "fp16" and any(record["eager_error"] is None for record in failed):
        advice = "The model overflows fp16 in eager too; use bf16."
    elif accuracy["tolerance"] is not None:
        advice = "Use a higher precision, or raise verify.tolerance."
    else:
        advice = "Unless the model is random or badly conditioned, this is a fault in buildtool; please report it."
        advice += "\n`buildtool debug RECIPE` finds the first kernel that disagrees with eager."
    return "\n".join([*(f"  {line}" for line in lines), advice])


def warnings(accuracy: dict[str, Any], precision: str) -> Iterator[str]:
    if unchecked := accuracy.get("unchecked"):
        yield f"not verified, because these were not checked: {_some(unchecked)}"
    moved = [x for x in accuracy.get("quantisation", {}).get("outputs", ()) if x["entry"] != GENERATE]
    for record in [x for x in moved if x["error"] is None or x["error"] > WORTH_A_WARNING][:_MOST_WARNINGS]:
        yield (
            f"{output_name(record)} is off by {error_text(record['error'])} through quantisation; "
            "check its quality on real data, or use a higher precision"
        )
    if accuracy.get("quantisation", {}).get("kl_divergence", 0) > _WORRYING_DIVERGENCE:
        yield f"quantisation has {cost_text(accuracy['quantisation'])}; check the quality of the text"
    poor = [each for each in accuracy["outputs"] if max(each["error"], each["eager_error"] or 0) > WORTH_A_WARNING]
    for record in poor[:_MOST_WARNINGS]:
        yield (
            f"{output_name(record)} is off by {record['error']:.2g} in {precision} (eager's own error is "
            f"{error_text(record['eager_error'])}); check its quality on real data, or use a higher precision"
        )
    if others := poor[_MOST_WARNINGS:]:
        yield f"so are {len(others)} more outputs, which `buildtool inspect` lists"
