"""Packages on CPUs other than the builder's, under qemu: nothing of this machine may leak into them."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from buildtool.formats.tensor_files import StoredTensor
from buildtool.package import manifest
from buildtool.reference.cases import read_cases
from compiler.harness import error

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "main.c"
FEATURES = torch.tensor([[0.5, -1, 2, 0], [1, 2, 3, 4]])  # as the example passes them
ARM = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"
MIXED = {"weights": "int4", "overrides": [{"module": "mix", "use": "int8", "weights": "keep"}]}
LAYERS = (
    "self.spread, self.local = nn.Linear(4, 40 * 21), nn.Conv1d(40, 40, 3, padding=1); "
    "self.norm, self.mix = nn.LayerNorm(40), nn.Linear(40, 37)"
)
FORWARD = """
x = self.norm(self.local(self.spread(x).view(-1, 40, 21)).tanh().transpose(1, 2))
x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
return nn.functional.gelu(self.mix(x)).mean(1)
"""


def run_example(project, target, precision, cc, emulator):
    if missing := [tool for tool in (cc, emulator[0]) if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    project.forward("x", FORWARD, LAYERS)
    np.savez("features.npz", x=FEATURES.numpy())
    project.set(name="scorer", target={"arch": target, "cc": cc}, precision=precision, samples="features.npz")
    package = Path(project.package()).resolve()
    subprocess.run([cc, EXAMPLE, f"-I{package}/include", f"-L{package}", "-lscorer", "-o", "score"], check=True)
    command = [*emulator, "./score", package / "scorer.weights.safetensors"]
    return package, subprocess.run(
        command, env=os.environ | {"LD_LIBRARY_PATH": package}, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("target", "precision", "cc", "emulator"),
    [
        ("x86-64-v2", "bf16", "cc", ("qemu-x86_64", "-cpu", "Nehalem")),
        ("x86-64-v3", "fp16", "cc", ("qemu-x86_64", "-cpu", "Haswell")),
        ("aarch64", "fp32", "aarch64-linux-gnu-gcc", (*ARM, "cortex-a53")),
        ("aarch64", "int8", "aarch64-linux-gnu-gcc", (*ARM, "cortex-a53")),
        ("aarch64", {"weights": "int4"}, "aarch64-linux-gnu-gcc", (*ARM, "cortex-a53")),
        ("aarch64-dotprod", MIXED, "aarch64-linux-gnu-gcc", (*ARM, "neoverse-n1")),
    ],
)
def test_a_package_runs_on_the_least_cpu_of_its_target(project, target, precision, cc, emulator):
    package, result = run_example(project, target, precision, cc, emulator)
    assert result.returncode == 0, result.stderr
    (output,) = manifest.read(package)["accuracy"]["outputs"]
    found = torch.from_numpy(np.loadtxt(result.stdout.splitlines()))
    expected = project.eager()(FEATURES)
    if isinstance(precision, dict):  # eager's result on the shipped weights
        (case,) = (x for x in read_cases(package / "reference.safetensors") if isinstance(x.inputs["x"], StoredTensor))
        expected = torch.tensor(case.outputs[output["output"]].sample).view(expected.shape)
    assert error(found, expected) <= output["limit"]


def test_a_cpu_that_lacks_the_instructions_gets_a_message(project):
    _, result = run_example(project, "x86-64-v3", "fp32", "cc", ("qemu-x86_64", "-cpu", "Nehalem"))
    assert result.returncode == 1
    assert "built for x86-64-v3, but this CPU lacks avx, avx2" in result.stderr
    _, result = run_example(project, "aarch64-dotprod", "fp32", "aarch64-linux-gnu-gcc", (*ARM, "cortex-a53"))
    assert "built for aarch64-dotprod, but this CPU lacks asimddp" in result.stderr
