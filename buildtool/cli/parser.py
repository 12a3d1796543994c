"""Declares the commands, and turns failures into messages and exit statuses."""

from __future__ import annotations

import argparse
import importlib
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from buildtool import __version__
from buildtool.errors import Error, RecipeError, UsageError
from buildtool.messages import os_failure
from buildtool.tasks.engine.task import STAGES

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        # A command's module is imported only when it runs, so that an idle build starts quickly.
        module, function = options.handler.split(":")
        status = getattr(importlib.import_module(f"buildtool.cli.{module}"), function)(options)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (Error, OSError) as error:
        message = os_failure(error) if isinstance(error, OSError) else str(error)
        print(message if isinstance(error, RecipeError) else f"error: {message}", file=sys.stderr)
        if getattr(options, "json", False) and options.handler.startswith("building:"):
            print(json.dumps({"ok": False, "packages": [], "tasks": [], "error": message}))
        return BAD_USAGE if isinstance(error, UsageError) else FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="buildtool", description="Builds PyTorch models into verified, standalone shared libraries."
    )
    parser.add_argument("--version", action="version", version=f"buildtool {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        added.set_defaults(handler=handler)
        return added

    build = command("build", "building:build", "build recipes into packages")
    _add_build_options(build)
    build.add_argument("--until", choices=STAGES, default="package", help="stop after this stage")
    build.add_argument("--dry-run", action="store_true", help="say what would run and why, and run nothing")
    build.add_argument("--locked", action="store_true", help="reproduce the lock file's release, and fail on drift")
    build.add_argument("--dump-ir", metavar="DIR", help="write the IR after each pass into this folder")
    _add_build_options(command("lock", "building:lock", "build, and write a lock file beside the recipe"))
    _add_recipes(command("validate", "building:validate", "check recipes without building them"))

    init = command("init", "starting:init", "write a recipe for a model")
    init.add_argument("model", metavar="MODEL", help="a hub id or folder, a timm name, or file.py[:name]")
    init.add_argument("-o", "--output", type=Path, metavar="FILE", help="the recipe to write (default: NAME.yaml)")
    init.add_argument("--subfolder", default="", metavar="DIR", help="the model's folder inside a Hugging Face one")
    init.add_argument("--name", help="the package's name (default: from the model's)")
    init.add_argument(
        "--input", action="append", default=[], metavar="NAME=DTYPE[SHAPE]", help="such as 'x=float32[batch,16]'"
    )

    inspect = command("inspect", "describing:inspect", "show a package's signature, kernels, memory and accuracy")
    _add_package(inspect)
    inspect.add_argument("--json", action="store_true", help="print the manifest")
    _add_package(command("verify", "running:verify", "check a package's files, and run its reference cases"))

    run = command("run", "running:run", "run a package on the tensors in a file")
    _add_package(run, runs=True)
    run.add_argument("-i", "--input", type=Path, required=True, metavar="FILE", help="a .safetensors or .npz file")
    run.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .safetensors or .npz file")

    _add_text_commands(command)

    bench = command("bench", "running:bench", "measure a package's latency and throughput")
    _add_benchmark_options(bench)
    bench.add_argument("--profile", action="store_true", help="also show the time of each kernel")
    bench.add_argument("--host-inputs", action="store_true", help="on a GPU, include the copies to it and back")
    bench.add_argument("--json", action="store_true", help="print one JSON object")

    diff = command("diff", "describing:diff", "compare two packages, and fail if the version hides a breaking change")
    diff.add_argument("old", type=Path, metavar="OLD")
    diff.add_argument("new", type=Path, metavar="NEW")
    diff.add_argument("--strict", action="store_true", help="also fail if the weights changed and the version did not")
    diff.add_argument("--precision", help="which precision to take from a release's folder")

    report = command("report", "describing:report", "write an HTML page about a package")
    _add_benchmark_options(report)
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: NAME-VERSION-TARGET-PRECISION.html")

    debug = command("debug", "debugging:debug", "find the first kernel that disagrees with eager")
    debug.add_argument("recipe", metavar="RECIPE")
    _add_settings(debug)
    _add_build_dir(debug)
    debug.add_argument("--entry", metavar="NAME", help="default: forward, or the first entry")
    debug.add_argument("--dim", action="append", type=_size, default=[], metavar="NAME=SIZE", help="default: small")
    debug.add_argument("-i", "--input", type=Path, metavar="FILE", help="a .safetensors or .npz file of inputs")
    debug.add_argument("--print", action="store_true", help="describe the values that each kernel writes")
    debug.add_argument("--save", type=Path, metavar="DIR", help="save those values, in a .npz file for each launch")
    debug.add_argument("--kernel", action="append", default=[], metavar="PATTERN", help="print and save only these")
    debug.add_argument("--sanitize", action="store_true", help="guard every buffer, to find out-of-bounds accesses")
    debug.add_argument("--tolerance", type=_positive(float), help="the relative error to allow in every value")

    clean = command("clean", "building:clean", "remove build files; packages are kept")
    _add_build_dir(clean)
    clean.add_argument("--trim", metavar="SIZE", help="instead, shrink the caches to a size such as 2G, or 0")

    schema = command("schema", "describing:schema", "print the JSON Schema of recipes")
    schema.add_argument("which", nargs="?", choices=("recipe", "manifest"), default="recipe")
    command("targets", "describing:targets", "list the targets, and which of them run here")
    return parser


def _add_text_commands(command: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    generate = command("generate", "answering:generate", "stream a package's answer to a text")
    _add_package(generate)
    generate.add_argument("text", metavar="TEXT")
    generate.add_argument("--max-new-tokens", type=_positive(int), metavar="N", help="default: until the model stops")
    generate.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    generate.add_argument("--seed", type=int, metavar="N", help="default: a new one")
    generate.add_argument("--raw", action="store_true", help="leave out the chat template")
    generate.add_argument("--threads", type=_positive(int), metavar="N", help="default: the package's")

    serve = command("serve", "answering:serve", "serve packages over HTTP, under their names")
    serve.add_argument("packages", nargs="+", type=Path, metavar="PACKAGE", help="a package's folder, or a release's")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    serve.add_argument("--api-key", metavar="KEY", help="require this bearer key (default: $BUILDTOOL_API_KEY)")
    count: dict[str, Any] = {"type": _positive(int), "metavar": "N"}
    serve.add_argument("--max-queue", default=256, help="requests for a model before 429 (default: 256)", **count)
    serve.add_argument("--max-body", metavar="SIZE", help="bytes before 413 (default: 2M of text, or 64M of tensors)")
    serve.add_argument("--cache-tokens", help="the most that a model's KV cache holds (default: no limit)", **count)
    serve.add_argument(
        "--drain-seconds",
        type=_positive(float),
        default=30.0,
        metavar="S",
        help="to finish after SIGTERM (default: 30)",
    )
    serve.add_argument("--precision", help="which precision to take from a release's folder")
    serve.add_argument("--device", help="cpu, cuda or cuda:N (default: the best that a release has)")
    serve.add_argument("--threads", help="for each model (default: the package's)", **count)


def _add_recipes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipes", nargs="+", metavar="RECIPE")
    _add_settings(parser)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="override a recipe's field")


def _add_build_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--build-dir", default=".buildtool", metavar="DIR", help="default: %(default)s")


def _add_build_options(parser: argparse.ArgumentParser) -> None:
    _add_recipes(parser)
    parser.add_argument("-o", "--output", default="dist", metavar="DIR", help="default: %(default)s")
    _add_build_dir(parser)
    parser.add_argument("-j", "--jobs", type=_positive(int), metavar="N", help="tasks, and compilers, to run at once")
    parser.add_argument("--force", action="store_true", help="run every task, and resolve the hub revision again")
    parser.add_argument("--cache", metavar="URL", help="a shared cache of task outputs: a folder, or s3://bucket/path")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler whose workers tune and compile")
    parser.add_argument("--json", action="store_true", help="print the packages and tasks as one JSON object")


def _add_package(parser: argparse.ArgumentParser, runs: bool = False) -> None:
    parser.add_argument("package", type=Path, metavar="PACKAGE", help="a package's folder, or a release's")
    parser.add_argument("--precision", help="which precision to take from a release's folder")
    if runs:
        parser.add_argument("--entry", metavar="NAME", help="default: forward, or the only entry")
        parser.add_argument("--threads", type=_positive(int), metavar="N", help="default: the package's")


def _add_benchmark_options(parser: argparse.ArgumentParser) -> None:
    _add_package(parser, runs=True)
    parser.add_argument(
        "--dim", action="append", type=_size, default=[], metavar="NAME=SIZE", help="default: the first tuning point"
    )
    parser.add_argument("--seconds", type=_positive(float), default=2.0, help="how long to measure (default: 2)")


def _positive(kind: type) -> Any:
    def positive_number(text: str) -> Any:
        if not 0 < (number := kind(text)) < math.inf:
            raise ValueError(text)
        return number

    return positive_number


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if not size.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, such as batch=8, not '{text}'")
    return name.strip(), int(size)
