"""Reads the settings that ship with a package."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from buildtool.errors import Error
from buildtool.messages import shown


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Empty if the package lacks that file."""
    try:
        settings = json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise Error(f"{shown(folder / name)} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise Error(f"{shown(folder / name)} does not hold a JSON object")
    return settings
