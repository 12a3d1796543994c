"""The manual's tutorial runs as written, and its links and paths lead somewhere."""

import contextlib
import io
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from serving import models
from serving.servers import serving
from transformers import BertForSequenceClassification

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:Save\sthis\sas\s`(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def run_line(project, line):
    """The exit status and the output of a command. Python runs in this process, so torch is not imported again."""
    program, *arguments = shlex.split(line)
    if program == "buildtool":
        done = project.cli(*arguments)
        return done.status, done.out + done.err
    if program == "python":
        with contextlib.redirect_stdout(io.StringIO()) as out:
            runpy.run_path(*arguments, run_name="__main__")
        return 0, out.getvalue()
    done = subprocess.run(["bash", "-ec", line], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def masked(text):
    """Without what differs between machines: the target, kernels' hashes, measured numbers and the width of columns."""
    text = re.sub(r"x86-64-v\d(-(vnni|bf16|amx))?|aarch64", "TARGET", text)
    return re.sub(" +", " ", re.sub(r"_[0-9a-f]{8}\b|\d\.\d\de-\d+|\b0\.\d{2,4}\b *", "#", text))


def test_the_tutorial_runs_and_prints_what_it_shows(project, monkeypatch, request):
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    request.addfinalizer(lambda: sys.modules.pop("model", None))
    blocks = BLOCK.findall((ROOT / "docs/tutorial.md").read_text())
    scores = []
    for at, (name, kind, body) in enumerate(blocks):
        assert name or kind in ("sh", "text"), f"this block is neither saved nor run:\n{body}"
        if name:
            project.write(name, body)
        elif kind == "sh":
            lines = body.splitlines() if body.startswith(("buildtool ", "python ")) else [body]
            statuses, outputs = zip(*(run_line(project, line) for line in lines), strict=True)
            shown, printed = blocks[at + 1][2], "".join(outputs)
            assert statuses == (0,) * (len(lines) - 1) + (int("error:" in shown),), printed
            for line in masked(shown).splitlines():
                assert line.removesuffix("...").strip() in masked(printed), printed
            if re.match(r"\[*0\.\d", shown):
                scores.append([float(number) for number in re.findall(r"0\.\d+", printed)])
    eager, from_python, from_c = scores
    np.testing.assert_allclose([from_python, from_c], [eager, eager], atol=2e-4)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
    paths = re.findall(
        r"(?<![\w/.])(?:\.ci|benchmarks|buildtool|examples|recipes|schemas|tests)/[\w/.-]*\w", page.read_text()
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_architecture_page_quotes_the_real_ir_and_code(project, monkeypatch):
    section = (ROOT / "docs/architecture.md").read_text().partition("## One model")[2].partition("\n## ")[0]
    model, *excerpts = (body for _, _, body in BLOCK.findall(section))
    project.write("model.py", f"from torch import nn\n\n\n{model}")
    project.set(model={"python": "model.py:Net"}, dims={"batch": {"max": 256}}, outputs=["y"], autotune="off")
    project.set(inputs={"x": {"dtype": "float32", "shape": ["batch", 64]}})
    monkeypatch.setenv("BUILDTOOL_CACHE_DIR", str(cache := project.folder / "cache"))
    assert project.cli("build", "recipe.yaml", "--set", "target=x86-64-v3", "--dump-ir", "ir").status == 0
    assert project.cli("build", "recipe.yaml", "--set", "target=sm_90").status == 0
    files = [*project.folder.glob("ir/*.ir"), *cache.glob("*/objects/linear*.c"), *cache.glob("*/triton/linear*.py")]
    written = "".join(file.read_text() for file in files)
    assert len(excerpts) == 5
    assert [line for body in excerpts for line in body.splitlines() if line != "..." and line not in written] == []
    assert set(re.findall(r"`(\d\d-\w+\.ir)`", section)) <= {file.name for file in files}


@pytest.mark.parametrize("page", ["README.md", "docs/serving.md"])
def test_the_first_screens_run_with_small_models(page, project):
    """A folder takes the place of the hub's model of its name."""
    models.sentence_model(project.folder / "sentence-transformers/all-MiniLM-L6-v2")
    models.chat_model(project.folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    models.bert(project.folder / "cross-encoder/ms-marco-MiniLM-L6-v2", BertForSequenceClassification, num_labels=1)
    with contextlib.ExitStack() as stack:
        url, asked = "", 0
        for _, kind, body in BLOCK.findall((ROOT / page).read_text()):
            body = body.replace("http://127.0.0.1:8000", url)
            if kind == "python":
                exec(body, {})
            for line in body.splitlines() if kind == "sh" else ():
                if line.startswith("buildtool serve"):
                    url = stack.enter_context(serving(*line.split()[2:-1])).url
                elif not line.startswith("pip "):
                    status, printed = run_line(
                        project, line + " --set autotune=off" * line.startswith("buildtool build")
                    )
                    assert status == 0, printed
                    asked += line.startswith("curl")
    assert asked
