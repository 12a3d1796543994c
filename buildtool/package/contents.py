"""Names a package's files, writes them, and keeps their checksums."""

from __future__ import annotations

import hashlib
import keyword
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import Error
from buildtool.formats.schema import PackageFormat
from buildtool.messages import shown

ASSETS, CHECKSUMS = "assets", "SHA256SUMS"
RELEASE_WHEEL: PackageFormat = "release-wheel"  # the one format that holds several packages

_PRERELEASE = re.compile(r"(a|alpha|b|beta|rc|dev)[.-]?([0-9]*)")
_PYTHON_SPELLING = {"alpha": "a", "beta": "b", "dev": ".dev"}


@dataclass(frozen=True)
class Identity:
    name: str
    version: str
    target: str
    precision: str
    variant: str

    @property
    def files(self) -> dict[str, str]:
        return {
            "library": f"lib{self.name}.so.{self.version}",
            "weights": f"{self.name}.weights.safetensors",
            "header": f"include/{self.name}.h",
            "reference": "reference.safetensors",
        }

    @property
    def soname(self) -> str:
        return f"lib{self.name}.so.{self.version.split('.')[0]}"

    @property
    def links(self) -> dict[str, str]:
        return {self.soname: self.files["library"], f"lib{self.name}.so": self.soname}

    @property
    def module(self) -> str:
        """The name under which the wheel is imported."""
        name = self.name.replace("-", "_")
        return f"{name}_" if keyword.iskeyword(name) else name

    @property
    def wheel_stem(self) -> str:
        """The distribution and its version, which carries the target and variant as Python's rules allow."""
        version, _, metadata = self.version.partition("+")
        release, _, prerelease = version.partition("-")
        local = [metadata, self.target, self.variant]
        if match := _PRERELEASE.fullmatch(prerelease):
            release += f"{_PYTHON_SPELLING.get(match[1], match[1])}{int(match[2] or 0)}"
        elif prerelease:
            release, local = f"{release}.dev0", [prerelease, *local]
        label = ".".join(re.findall("[a-z0-9]+", " ".join(local).lower()))
        return f"{re.sub('[-_]+', '_', self.name).strip('_').lower()}-{release}+{label}"

    @property
    def release_wheel_stem(self) -> str:
        """Without the local part of the version, which package indexes refuse."""
        return self.wheel_stem.partition("+")[0]

    @property
    def folder(self) -> str:
        return f"{self.name}-{self.version}/{self.target}/{self.variant}"

    def path_as(self, form: PackageFormat, machine: str) -> str:
        """Where that one of `package.formats` goes, under the output folder. `machine` is the library's."""
        return {
            "dir": self.folder,
            "tar": f"{self.name}-{self.version}-{self.target}-{self.variant}.tar",
            "wheel": f"{self.wheel_stem}-py3-none-linux_{machine}.whl",
        }[form]


def assemble(folder: Path, identity: Identity, parts: dict[str, Path], copy: Callable[[Path, Path], None]) -> None:
    """Writes all but the manifest and the checksums. `parts` has a file for each role of `Identity.files`."""
    for role, name in identity.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        # A copy, not a link: damage to a published file must not reach the build folder.
        copy(parts[role], folder / name)
    (folder / identity.files["library"]).chmod(0o755)
    for name, target in identity.links.items():
        (folder / name).symlink_to(target)
    fields = {
        **identity.files,
        "name": identity.name,
        "version": identity.version,
        "release": re.split("[-+]", identity.version)[0],
        "soname": identity.soname,
    }
    for template, name in {
        "Config.cmake": f"cmake/{identity.name}Config.cmake",
        "ConfigVersion.cmake": f"cmake/{identity.name}ConfigVersion.cmake",
        "package.pc": f"pkgconfig/{identity.name}.pc",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(fill_template(template, fields))


def fill_template(template: str, fields: dict[str, str]) -> str:
    text = (Path(__file__).parent / "templates" / f"{template}.in").read_text(encoding="utf-8")
    return re.sub(r"@([a-z]+)@", lambda slot: fields[slot[1]], text)


def listing(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def write_checksums(folder: Path, digest: Callable[[Path], str | None]) -> None:
    names = [name for name in listing(folder) if not (folder / name).is_symlink()]
    (folder / CHECKSUMS).write_text("".join(f"{digest(folder / name)}  {name}\n" for name in names))


def check_files(folder: Path, identity: Identity) -> int:
    """Raises unless every file matches its checksum and the links are in place. Returns the number of files."""
    try:
        lines = (folder / CHECKSUMS).read_text(errors="replace").splitlines()
    except OSError as error:
        raise Error(f"cannot read {shown(folder / CHECKSUMS)}: {error.strerror}") from None
    recorded = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
    present = listing(folder)
    faults = [f"{name} has no checksum" for name in (*identity.files.values(), "manifest.json") if name not in recorded]
    for name, digest in recorded.items():
        if name not in present:
            faults.append(f"{name or digest} is missing")
            continue
        with (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                faults.append(f"{name} does not match its checksum")
    # A wheel cannot hold links, and loading does not need them, so only wrong ones count.
    for name in identity.links.keys() & set(present):
        if (folder / name).resolve() != (folder / identity.files["library"]).resolve():
            faults.append(f"{name} is not a link to {identity.files['library']}")
    if faults:
        raise Error("\n  ".join([f"{shown(folder)} is damaged:", *faults]))
    return len(recorded)
