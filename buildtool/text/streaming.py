"""Turns tokens into text as they come, so that the pieces add up to what decoding them all would give."""

from __future__ import annotations

from collections.abc import Sequence

from buildtool.text.tokenizer import Tokenizer

_CONTEXT = 4  # tokens, which hold any character


class Detokenizer:
    """A token's text depends on its neighbours: a character may span several, and a text's first loses its space."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._given = [token for token in before if token not in tokenizer.special_ids][-_CONTEXT:]
        self._held: list[int] = []

    def add(self, token: int) -> str:
        if token in self._tokenizer.special_ids:
            return ""
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._given, self._held = self._held, []
        return text

    def rest(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._given + self._held)[len(decode(self._given)) :]


class StopStrings:
    """Ends a text before the first of `stops`, and holds back whatever may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.has_stopped = stops, "", False

    def add(self, piece: str, is_last: bool = False) -> str:
        text = self._held + piece
        if places := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(places)]
        open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if is_last else next(open_ends, len(text))
        self._held = text[end:]
        return text[:end]
