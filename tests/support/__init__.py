"""Two ways to build in a test: `Project` goes through a recipe, and `support.modules` straight from an nn.Module."""

from support.project import MODEL, RECIPE, Project, statuses, tasks_that_ran, tree

__all__ = ["MODEL", "RECIPE", "Project", "statuses", "tasks_that_ran", "tree"]
