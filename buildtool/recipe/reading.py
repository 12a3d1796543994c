"""From files to checked recipes, with every mistake reported at once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from buildtool.errors import RecipeError
from buildtool.recipe.fields import Recipe, recipe_from
from buildtool.recipe.meaning import semantic_mistakes
from buildtool.recipe.merging import apply_setting, combinations, inherited_tree, without_replaced_dims
from buildtool.recipe.spelling import respell
from buildtool.recipe.structure import structural_mistakes
from buildtool.recipe.tree import Mistake, refuse

FORMAT = 1


def read_recipes(files: Iterable[str | os.PathLike[str]], settings: Sequence[str] = ()) -> list[Recipe]:
    """One recipe for each file, or for each combination of its matrix. `settings` are `--set` arguments."""
    recipes: list[Recipe] = []
    report: list[str] = []
    for file in dict.fromkeys(Path(os.path.abspath(os.path.expanduser(file))) for file in files):
        mistakes: list[Mistake] = []
        fatal = []
        try:
            recipes += _read(file, settings, mistakes)
        except RecipeError as error:
            fatal.append(str(error))
        mistakes.sort(key=lambda mistake: (mistake.at.source, mistake.at.line, mistake.at.column))
        report += [*map(str, mistakes), *fatal]
    if report:
        raise RecipeError("\n".join(dict.fromkeys(report)))
    return recipes


def _read(file: Path, settings: Sequence[str], mistakes: list[Mistake]) -> list[Recipe]:
    tree = inherited_tree(file, mistakes)
    for setting in settings:
        tree = apply_setting(tree, setting, mistakes)
    if (version := tree.find("format")) and isinstance(version.value, int) and version.value > FORMAT:
        raise refuse(version.at, f"this recipe has format {version.value}, newer than {FORMAT}; upgrade buildtool")
    recipes = []
    for combination, coordinates in combinations(tree, mistakes):
        combination = without_replaced_dims(respell(combination))
        faults = list(structural_mistakes(combination))
        mistakes += [mistake for _, mistake in faults]
        mistakes += semantic_mistakes(combination, (path for path, _ in faults))
        if not mistakes:
            recipes.append(recipe_from(combination, file, coordinates))
    return recipes
