"""What calibration has seen of each layer's inputs. A lock file holds it, so it is small and exact."""

from __future__ import annotations

import base64
import json
from dataclasses import asdict, dataclass, field

import numpy as np

_PER_OCTAVE, _MIDDLE = 4, 128
_SQUARES = np.array([2 ** ((code - _MIDDLE) / _PER_OCTAVE) for code in range(256)], np.float32)


@dataclass
class Statistics:
    squares: dict[str, str] = field(default_factory=dict)  # by family: a byte for each column, in base64
    # A scale, a zero point, and then as float16 in base64: each channel's share of that scale, and its mean in steps.
    grids: dict[str, tuple[float, float, str]] = field(default_factory=dict)

    def set_grid(self, name: str, scale: float, zero: float, shares: np.ndarray, means: np.ndarray) -> None:
        halves = np.stack([shares, (means / scale).clip(-6e4, 6e4)]).astype("<f2")
        self.grids[name] = scale, zero, base64.b64encode(halves.tobytes()).decode()

    def grid(self, name: str) -> np.ndarray:
        """As the raw weight has it."""
        scale, zero, text = self.grids[name]
        shares, means = np.frombuffer(base64.b64decode(text), "<f2").astype(float).reshape(2, -1)
        return np.stack([shares * scale, 1 / (shares * scale), np.full_like(means, zero), means * scale]).astype("f4")

    def set_mean_squares(self, family: str, squares: np.ndarray) -> None:
        """Only their ratios matter. A column that was always zero may not be so for other inputs."""
        typical = np.median(squares[squares > 0]) if squares.any() else 1
        codes = np.rint(np.log2(squares / typical + 0.01) * _PER_OCTAVE) + _MIDDLE
        self.squares[family] = base64.b64encode(codes.clip(0, 255).astype(np.uint8).tobytes()).decode()

    def mean_squares(self, family: str) -> np.ndarray | None:
        text = self.squares.get(family)
        return _SQUARES[np.frombuffer(base64.b64decode(text), np.uint8)] if text else None

    def text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def parse(text: str) -> Statistics:
        return Statistics(**json.loads(text))
