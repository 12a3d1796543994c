"""Reads and checks recipes. Nothing here imports torch."""

from buildtool.recipe.fields import Recipe
from buildtool.recipe.reading import read_recipes

__all__ = ["Recipe", "read_recipes"]
