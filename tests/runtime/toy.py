"""Builds toy_program.c into packages, so that the runtime is tested apart from the compiler."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from buildtool import archive
from buildtool.compiler import runtime
from buildtool.loader import open_model

HERE = Path(__file__).parent
FLAGS = ("-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fPIC", "-fvisibility=hidden", "-pthread")
LIBRARIES = ("-pthread", "-lm", "-ldl")

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
INITIAL = np.array([10, 20, 30, 40], np.float32)
SPECS = (
    archive.TensorSpec("table", "float32", (10, 4)),
    archive.TensorSpec("scale", "float32", (4,)),
    archive.TensorSpec("initial", "float32", (4,)),
)
LAYOUT = archive.plan_layout(SPECS)


def write_weights(path, scale=2, layout=LAYOUT):
    with archive.create(path, layout) as tensors:
        for name, value in (("table", TABLE), ("scale", scale), ("initial", INITIAL)):
            tensors[name].view(np.float32)[:] = np.ravel(value)
    return path


def inputs(batch):
    return {"x": np.arange(4 * batch, dtype=np.float32).reshape(batch, 4), "ids": np.arange(batch) % 10}


def expected(x, ids, scale=2):
    return TABLE[np.asarray(ids)] * scale + np.asarray(x)


def program_flags(name="toy", layout=LAYOUT):
    """What toy_program.c and the runtime's exports.c need to be told."""
    return [
        f"-DBT_PREFIX={name.replace('-', '_')}",
        '-DBT_VERSION="1.2.0"',
        f'-DTOY_FINGERPRINT="{layout.fingerprint}"',
        f"-DTOY_FILE_BYTES={layout.file_bytes}",
        f"-DTOY_DATA_OFFSET={layout.data_offset}",
        *(f"-DTOY_{spec.name.upper()}={layout.entries[spec.name].offset}" for spec in SPECS),
    ]


@dataclass(frozen=True)
class Package:
    folder: Path
    name: str

    @property
    def library(self):
        return self.folder / f"lib{self.name}.so"

    @property
    def weights(self):
        return self.folder / f"{self.name}.weights.safetensors"

    def open(self, weights=None, **options):
        return open_model(self.library, weights or self.weights, self.name, **options)

    def write_manifest(self, **fields):
        files = {"library": self.library.name, "weights": self.weights.name}
        manifest = {"format": 1, "name": self.name, "version": "1.2.0", "target": "x86-64-v2", "precision": "fp32"}
        (self.folder / "manifest.json").write_text(json.dumps({**manifest, "files": files, **fields}))


class Builder:
    """Compiles each of the runtime's files once, with one compiler and one set of flags."""

    def __init__(self, folder, flags=("-O1",), cc="cc"):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.command = [cc, *FLAGS, *flags, "-I", runtime.DIRECTORY, "-I", self.folder]
        (self.folder / "toy.h").write_text(runtime.header("toy"))

    def objects(self, sources):
        paths = [self.folder / f"{source.stem}.o" for source in sources]
        missing = [source for source, path in zip(sources, paths, strict=True) if not path.exists()]
        if missing:
            subprocess.run([*self.command, "-c", *missing], cwd=self.folder, check=True)
        return paths

    def link(self, output, *arguments, gpu=False, name="toy", layout=LAYOUT):
        program = [HERE / "toy_program.c", runtime.EXPORTS, *program_flags(name, layout)]
        if gpu:
            program.append(f"-DTOY_GPU={90 if gpu is True else gpu}")
        objects = self.objects(runtime.sources("cuda" if gpu else "cpu"))
        subprocess.run([*self.command, *program, *objects, *arguments, "-o", output, *LIBRARIES], check=True)
        return output

    def package(self, folder, *defines, gpu=False, name="toy", layout=LAYOUT):
        package = Package(Path(folder), name)
        package.folder.mkdir(parents=True, exist_ok=True)
        self.link(package.library, "-shared", "-Wl,-z,defs", *defines, gpu=gpu, name=name, layout=layout)
        write_weights(package.weights, layout=layout)
        package.write_manifest(**({"target": "sm_90"} if gpu else {}))
        return package
