"""A package as one file: a tar or a wheel. The same package always gives the same bytes."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from buildtool.package.contents import Identity, fill_template, listing

_ROOT = Path(__file__).parents[1]
_LOADER = ("errors.py", "host.py", "targets.py", "loader/*.py")
_EARLIEST_ZIP_DATE = (1980, 1, 1, 0, 0, 0)


def write_tar(folder: Path, identity: Identity, path: Path) -> None:
    """It unpacks to NAME-VERSION/TARGET/VARIANT, so the tars of one release merge into its folder."""
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name in listing(folder):
            member = tarfile.TarInfo(f"{identity.path_as('dir')}/{name}")
            if name in identity.links:
                member.type, member.linkname, member.mode = tarfile.SYMTYPE, identity.links[name], 0o777
                tar.addfile(member)
                continue
            member.size = (folder / name).stat().st_size
            member.mode = 0o755 if name == identity.files["library"] else 0o644
            with (folder / name).open("rb") as file:
                tar.addfile(member, file)


def write_wheel(folder: Path, identity: Identity, path: Path) -> None:
    """It carries its own copy of the loader, and so needs only NumPy."""
    record = f"{identity.wheel_stem}.dist-info/RECORD"
    rows = []
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in _wheel_members(folder, identity, tag=path.stem.split("-", 2)[2]):
            rows.append(f"{name},{_add(wheel, name, content)}\n")
        _add(wheel, record, "".join([*rows, f"{record},,\n"]))


def _wheel_members(folder: Path, identity: Identity, tag: str) -> Iterator[tuple[str, Path | str]]:
    module, stem = identity.module, identity.wheel_stem
    yield f"{module}/__init__.py", fill_template("wheel_init.py", vars(identity))
    yield f"{module}/_buildtool/__init__.py", ""
    for source in sorted(file for pattern in _LOADER for file in _ROOT.glob(pattern)):
        text = re.sub(r"(?m)^(\s*from )buildtool\b", rf"\1{module}._buildtool", source.read_text(encoding="utf-8"))
        yield f"{module}/_buildtool/{source.relative_to(_ROOT)}", text
    yield from ((f"{module}/package/{name}", folder / name) for name in listing(folder) if name not in identity.links)
    distribution, version = stem.split("-")
    yield (
        f"{stem}.dist-info/METADATA",
        f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n"
        f"Summary: The model {identity.name}, compiled for {identity.target} in {identity.precision}\n"
        "Requires-Python: >=3.11\nRequires-Dist: numpy>=1.26\n",
    )
    yield f"{stem}.dist-info/WHEEL", f"Wheel-Version: 1.0\nGenerator: buildtool\nRoot-Is-Purelib: false\nTag: {tag}\n"


def _add(wheel: zipfile.ZipFile, name: str, content: Path | str) -> str:
    """Returns the hash and size, as RECORD wants them. Weights barely compress, so nothing is compressed."""
    member = zipfile.ZipInfo(name, _EARLIEST_ZIP_DATE)
    member.external_attr = 0o100644 << 16
    member.file_size = content.stat().st_size if isinstance(content, Path) else len(content.encode())
    digest = hashlib.sha256()
    source = content.open("rb") if isinstance(content, Path) else io.BytesIO(content.encode())
    with source, wheel.open(member, "w") as stored:
        while chunk := source.read(1 << 20):
            digest.update(chunk)
            stored.write(chunk)
    return f"sha256={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')},{member.file_size}"


WRITERS = {"tar": write_tar, "wheel": write_wheel}
