"""A made-up buffer, which need never be whole in the host's memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Elements(Protocol):
    def __getitem__(self, places: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Repeated:
    """`count` elements, which repeat a pattern."""

    pattern: np.ndarray
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * self.pattern.itemsize

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        if places.size and not 0 <= places.min() <= places.max() < self.count:
            raise IndexError(f"an access reaches outside {self.count} elements")
        return np.asarray(self.pattern[places % max(len(self.pattern), 1)])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.resize(self.pattern, self.count)
