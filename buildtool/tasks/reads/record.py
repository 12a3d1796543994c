"""The record of what a model read, which a worker sends back to the build."""

from __future__ import annotations

from dataclasses import dataclass, field

from buildtool.compiler.frontend.loading.installed import Search


@dataclass
class Reads:
    """What a worker saw. Each absolute path maps to its state when it was read, or to None if that is unknown."""

    files: dict[str, int] = field(default_factory=dict)  # ctime
    entries: dict[str, bool | None] = field(default_factory=dict)  # whether it existed
    listings: dict[str, int | None] = field(default_factory=dict)  # ctime
    made: set[str] = field(default_factory=set)  # files that it wrote, and would read in its next run
    measured: set[str] = field(default_factory=set)  # files of which it took only the size or the time
    imports: list[Search] = field(default_factory=list)
    variables: set[str] = field(default_factory=set)
    hub_commits: dict[str, str] = field(default_factory=dict)  # by repository, of the models that it opened
    whole_environment: bool = False
    uses_cwd: bool = False
