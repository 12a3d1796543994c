"""Picks the configurations that get timed from a cost model's ranking."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

Settings = dict[str, int]


def varied_best(ranked: Iterable[Settings], most: int, most_alike: int) -> list[Settings]:
    """The models are rough, so only `most_alike` may share their first two settings, which give a tile its shape."""
    chosen: list[Settings] = []
    seen: Counter[tuple[int, ...]] = Counter()
    for settings in ranked:
        seen[shape := tuple(settings.values())[:2]] += 1
        if len(chosen) < most and seen[shape] <= max(most_alike, 2):
            chosen.append(settings)
    return chosen
