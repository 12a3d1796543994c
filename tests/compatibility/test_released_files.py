"""Files and programs from each release, which every later one must accept. They are added to, and never changed."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from buildtool.recipe import read_recipes
from buildtool.tasks.lock_file import locked_package

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the packages are for x86-64")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def release(request, project):
    shutil.copytree(request.param, project.folder, dirs_exist_ok=True)
    subprocess.run(["tar", "xzf", "package.tar.gz", "--one-top-level=old"], check=True)
    return project


def assert_prints_the_scores(*command):
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), np.loadtxt("scores.txt"), atol=1e-5)


def test_the_package_opens(release):
    for command in ("verify", "inspect", "report"):
        assert release.cli(command, "old/scorer-1.0.0").status == 0
    assert_prints_the_scores(sys.executable, "program.py", "old/scorer-1.0.0")


def test_the_recipe_builds_a_package_that_the_old_programs_can_call(release):
    built = json.loads(release.cli("build", "recipe.yaml", "--json").out)
    old, new = Path("old/scorer-1.0.0/x86-64-v2/fp32"), Path(built["packages"][0]["path"]).resolve()
    assert release.cli("diff", old, new).status == 0
    assert_prints_the_scores(sys.executable, "program.py", new)
    subprocess.run(
        ["cc", "-std=c99", "program.c", f"-I{old}/include", f"-L{old}", "-lscorer", "-o", "old/run"], check=True
    )
    assert_prints_the_scores("env", f"LD_LIBRARY_PATH={new}", "old/run", new / "scorer.weights.safetensors")


def test_the_lock_file_is_read_whole_and_only_the_tools_have_drifted(release):
    locked = locked_package(*read_recipes(["recipe.yaml"]))
    assert locked.accuracy["verified"] and json.loads(locked.tuning)
    done = release.cli("build", "recipe.yaml", "--locked")
    assert done.status == 0 or "Undo the change" in done.err
