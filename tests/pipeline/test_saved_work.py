"""Work that a build shares between packages, or begins early, changes nothing that it publishes."""

import hashlib

import pytest
from support import tasks_that_ran, tree

import buildtool
from buildtool.compiler.toolchain.c_compiler import Toolchain
from buildtool.tasks.engine.digests import Digests
from buildtool.tasks.engine.progress import Progress
from buildtool.tasks.engine.workers import Workers
from buildtool.tasks.stages import package

TARGETS = ["x86-64-v2", "x86-64-v3"]


class EagerRuns(Progress):
    def __init__(self):
        self.tasks = set()

    def advanced(self, task, activity, done, total):
        if task.name == "eager-error" and activity.startswith("running eager"):
            self.tasks.add(task)


def test_targets_share_eagers_results_and_what_it_read(project):
    project.write("scale.txt", "2")
    project.forward("x", "return x.sin() * float(open('scale.txt').read())")
    project.set(matrix={"target": TARGETS, "precision": ["bf16", "fp16"]})
    together = project.build(progress=(runs := EagerRuns())).packages
    assert len(runs.tasks) == 2
    for each in (each for each in together if each.target == TARGETS[1]):
        settings = f"target={each.target}", f"precision={each.precision}"
        assert tree(project.package(*settings, output="alone", build_dir="elsewhere")) == tree(each.path)

    project.write("scale.txt", "3")
    reasons = [task.reason for task in project.build(dry_run=True).tasks if task.task == "eager-error"]
    assert ["scale.txt" in reason for reason in reasons] == [True] * 4


def test_packages_with_other_cases_share_nothing(project):
    other = project.write("other.yaml", "{extends: recipe.yaml, package: {variant: b}, verify: {effort: thorough}}")
    places = {"output": project.folder / "dist", "build_dir": project.folder / ".buildtool"}
    result = buildtool.build(project.recipe, other, progress=(runs := EagerRuns()), **places)
    assert [task.task for task in result.tasks].count("export") == 1
    assert len(runs.tasks) == 2


def test_link_finds_the_runtime_that_was_compiled_during_export(project, monkeypatch):
    def recorded(toolchain, units):
        early.extend(objects := compile_units(toolchain, units))
        return objects

    early, compile_units = [], Toolchain.compile
    monkeypatch.setenv("BUILDTOOL_CACHE_DIR", str(project.folder / "cache"))
    monkeypatch.setattr(Toolchain, "compile", recorded)
    project.build(jobs=2)
    (context,) = project.folder.glob("cache/**/context-*.o")
    assert context in early


def test_a_failed_head_start_fails_nothing(project, monkeypatch):
    def fail(*_):
        raise buildtool.Error("no compiler")

    monkeypatch.setattr(package, "_compile_early", fail)
    monkeypatch.setattr(Workers, "prepare", fail)
    project.assert_matches_eager(buildtool.load(project.package(jobs=2)))


def test_an_idle_build_starts_nothing_early(project, monkeypatch):
    project.build()
    monkeypatch.setattr(Workers, "_first_idle", lambda *_: pytest.fail("a worker was asked for"))
    assert tasks_that_ran(project.build(jobs=2)) == set()


def test_a_copy_takes_a_digest_only_while_both_files_are_unchanged(tmp_path):
    digests, original, copy = Digests(), tmp_path / "original", tmp_path / "copy"
    for content in (b"a" * (1 << 20), b"b" * (1 << 20)):
        original.write_bytes(content)
        for _ in range(2):  # before its digest is known, and after
            digests.copy(original, copy)
            assert digests.of(copy) == digests.of(original) == hashlib.sha256(content).hexdigest()
    copy.write_bytes(b"c" * (1 << 20))
    assert digests.of(copy) != digests.of(original)
