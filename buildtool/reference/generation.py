"""How a reference case drives the generator.

Its inputs have a row for each sequence. A part of the row of `context` is appended first, then `scored` with all its
logits, and then each token of `decoded` in a step that the sequences share. The output has the logits of the last two.
`encoded` has an encoder's inputs. They are few, so the sequences take them in turn, as forks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from buildtool.formats.generation import GENERATE
from buildtool.reference.cases import Case, Generated

INPUTS = "context", "scored", "decoded", "encoded"
_LONGEST_OTHER, _MOST_ENCODED = 40, 3


def context_lengths(sequences: int, context: int) -> list[int]:
    """The first sequence takes all of it. The others are short, of mixed lengths, and the second has none."""
    return [context, *(29 * number % (min(context, _LONGEST_OTHER) + 1) for number in range(sequences - 1))]


def encoder_inputs(encoded: Any) -> list[Any]:
    """The rows, if there is an encoder. Those of tokens get mixed lengths."""
    if encoded.ndim > 2:
        return list(encoded)
    longest = encoded.shape[1]
    return [row[:length] for row, length in zip(encoded, (longest, 1 + longest // 9, 1 + longest // 2), strict=False)]


@dataclass(frozen=True)
class CaseMaker:
    """The fields are those of the IR's `Generation`."""

    max_length: int
    token_limit: int
    refused: int | None
    encoder_shape: tuple[int, ...]
    encoder_token_limit: int

    @classmethod
    def of(cls, generation: object) -> CaseMaker:
        return cls(*(getattr(generation, name) for name in cls.__dataclass_fields__))

    def case(self, seed: int, sequences: int, context: int, scored: int, decoded: int, encoded: int) -> Case:
        """The lengths are cut to fit."""
        decoded = min(decoded, self.max_length // 2)
        scored = min(scored, self.max_length - decoded)
        sizes = {"context": min(context, self.max_length - scored - decoded), "scored": scored, "decoded": decoded}
        sides = [(0, self.token_limit - 1)]
        if self.refused is not None:
            sides = [(0, self.refused - 1), (self.refused + 1, self.token_limit - 1)]
        tokens, seed = max(sides, key=lambda side: side[1] - side[0]), len(INPUTS) * seed
        inputs = {
            name: Generated("int64", (sequences, size), tokens, seed + number)
            for number, (name, size) in enumerate(sizes.items(), 1)
        }
        rows = min(sequences, _MOST_ENCODED)
        if self.encoder_token_limit:
            sizes["encoded"] = min(encoded, *self.encoder_shape)
            inputs["encoded"] = Generated("int64", (rows, sizes["encoded"]), (0, self.encoder_token_limit - 1), seed)
        elif self.encoder_shape:
            inputs["encoded"] = Generated("float32", (rows, *self.encoder_shape), (-1, 1), seed)
        else:
            inputs["encoded"] = Generated("int64", (0, 0), None, seed)
        return Case(GENERATE, {"sequences": sequences, **sizes}, dict(inputs), {})
