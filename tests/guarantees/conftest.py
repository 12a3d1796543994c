from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def shipped(project):
    """Makes the project extend one of the shipped recipes."""

    def extend(name, **changes):
        project.fields = {}
        project.set(extends=str(RECIPES / f"{name}.yaml"), **{"autotune": "off"} | changes)
        return project

    return extend
