"""examples/c, built and run with the commands at the top of its main.c."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/c"


def test_the_c_example_prints_what_eager_computes(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("dist", ".buildtool"))
    build, *commands = re.findall(r"^ \*     (.*)$", (folder / "main.c").read_text(), re.MULTILINE)
    script = "\n".join([f"{build} >&2", *commands])
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    torch.manual_seed(0)
    eager = runpy.run_path(folder / "model.py")["scorer"]()(torch.tensor([[0.5, -1, 2, 0], [1, 2, 3, 4]]))
    np.testing.assert_allclose(np.loadtxt(result.stdout.splitlines()), eager.detach(), atol=1e-5)

    refusal = subprocess.run([folder / "score", "missing"], cwd=folder, capture_output=True, text=True)
    assert (refusal.returncode, refusal.stderr) == (1, "error: cannot read missing: No such file or directory\n")
