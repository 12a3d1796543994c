"""Whatever its bytes, a recipe is read or refused with a RecipeError. run.py starts this."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["buildtool"]):
    from buildtool.errors import RecipeError
    from buildtool.recipe import read_recipes


def read(content):
    Path("fuzzed.yaml").write_bytes(content)
    try:
        read_recipes(["fuzzed.yaml"])
    except RecipeError as error:
        assert "fuzzed.yaml" in str(error), "a message names its file"


if __name__ == "__main__":
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
