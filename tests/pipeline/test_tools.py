"""What a build knows of its tools: its own source, the C compiler, Triton, and the cores that they may use."""

import ast
import os
import shutil
from pathlib import Path

import pytest
import triton
from support import tasks_that_ran, tree

import buildtool
from buildtool.compiler.toolchain import environment
from buildtool.compiler.toolchain.own_source import OwnSource
from buildtool.cores import usable_cores
from buildtool.tasks.engine import tools, workers

PTXAS = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"


def wrapper(project, name, program, flags=""):
    path = project.write(f"bin/{name}", f'#!/bin/sh\nexec {program} {flags} "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_a_parts_source_holds_all_that_it_imports():
    source = OwnSource()
    front_end = tools.files_of("front end", source)
    assert {
        "compiler/options.py",
        "compiler/toolchain/triton_internals.py",
        "formats/tensor_files.py",
        "tasks/stages/gate.py",
    } <= front_end
    assert not any(file.startswith("compiler/backends/") for file in front_end)
    assert {"tasks/stages/lower.py", "compiler/runtime/program.h"} <= tools.files_of("compiler", source)
    for file in (file for file in source.files if file.endswith(".py")):
        for node in ast.walk(ast.parse(source.files[file])):
            assert not (isinstance(node, ast.ImportFrom) and node.level), f"the scan misses a relative import in {file}"


def test_the_c_compilers_environment_is_kept_from_it(project, monkeypatch):
    published = tree(project.package())
    project.write("include/stdint.h", "#error the wrong header")
    project.write("include/libm.so", "not a library")
    for name in ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH", "LD_RUN_PATH"):
        monkeypatch.setenv(name, f"{project.folder}/include/")
    monkeypatch.setenv("BUILDTOOL_CACHE_DIR", str(project.folder / "cache"))
    assert tasks_that_ran(project.build()) == set()
    shutil.rmtree(next(project.folder.glob(".buildtool/*/link")))
    assert tree(project.package()) == published


@pytest.mark.parametrize("name", ["cc", "as", "ld"])
def test_another_compiler_assembler_or_linker_on_the_path_is_drift(project, monkeypatch, name):
    monkeypatch.delenv("CC", raising=False)
    project.build(write_lock=True)
    real = shutil.which(name)
    monkeypatch.setenv("PATH", f"{project.folder}/bin:{os.environ['PATH']}")
    wrapper(project, name, real)
    identity = tools.Tools().compiler(("cc",))
    with pytest.raises(buildtool.Error, match=r"cc: .* -> .*\(script"):
        project.build(locked=True)
    wrapper(project, name, real, "-O1")
    assert tools.Tools().compiler(("cc",)) != identity


def test_tritons_environment_is_kept_from_it_or_counts(project, monkeypatch):
    def library():
        return (project.package() / "libtiny.so.1.0.0").read_bytes()

    project.forward("x", "return x.sin() * 3")
    project.set(target="sm_80")
    project.build(write_lock=True)
    plain = library()
    for name, value in (("PTXAS_OPTIONS", "-O0"), ("TRITON_PTXAS_PATH", wrapper(project, "ptxas", PTXAS, "-O0"))):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(buildtool.Error, match=f"triton: unset -> {name}"):
                project.build(locked=True)
            assert library() != plain
    assert library() == plain
    hidden = ("DISABLE_PTXAS_OPT", "DISABLE_LLVM_OPT", "TRITON_LIBDEVICE_PATH", "AMDGCN_USE_BUFFER_OPS", "USE_IR_LOC")
    assert environment.triton_environment(dict.fromkeys(hidden, "1")) == {}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "cpu.max": "800000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "10000 100000"}, 1),
        ("3:cpu,cpuacct:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
    ],
    ids=range(5),
)
def test_compilers_are_as_many_as_the_cgroup_allows(project, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert usable_cores(project.folder) == 16
    project.write("proc/self/cgroup", f"{groups}\n")
    for name, text in files.items():
        project.write(f"sys/fs/cgroup/{name}", f"{text}\n")
    assert usable_cores(project.folder) == cores


def test_eager_s_threads_soon_stop_spinning_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT")
    assert workers._environment(for_torch=True)["GOMP_SPINCOUNT"] == "1000"
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    assert workers._environment(for_torch=True)["GOMP_SPINCOUNT"] == "7"
