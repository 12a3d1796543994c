"""How the benchmarks check an output. A time counts for nothing where the result is wrong."""

import torch

from buildtool.loader import find_package
from buildtool.package import manifest


def relative_error(found, expected):
    found = torch.as_tensor(found).to(expected.device, torch.float32)
    return float((found - expected).norm() / expected.norm())


def gate_limit(package, precision=None):
    """The error that the accuracy gate allows a package's one output, with room for its quantisation."""
    (output,) = manifest.read(folder := find_package(package, precision))["accuracy"]["outputs"]
    return output["limit"] + room_for_quantisation(folder)


def room_for_quantisation(folder):
    """Half as much again as it moved eager in the build, since these are other inputs."""
    costs = manifest.read(folder)["accuracy"].get("quantisation", {}).get("outputs", ())
    return 1.5 * max((each["error"] for each in costs), default=0)


def is_wrong(label, error, limit):
    """Prints a wrong result too. An error of NaN is wrong."""
    if wrong := not error <= limit:
        print(f"WRONG: {label} has an error of {error:.1e}, over {limit:.1e}", flush=True)
    return wrong
