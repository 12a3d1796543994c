"""A package's tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import tokenizers

from buildtool.errors import Error
from buildtool.messages import shown
from buildtool.text.assets import read_settings
from buildtool.text.chat import template_in

FILE = "tokenizer.json"
Text = str | tuple[str, str]  # one text, or a pair
Side = Literal["left", "right"]


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._plain = self._read()
        self._truncating: dict[tuple[int, Side], tokenizers.Tokenizer] = {}
        self.settings = read_settings(folder, "tokenizer_config.json")
        self.special_tokens = {
            key: token
            for settings in (read_settings(folder, "special_tokens_map.json"), self.settings)
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(token := value["content"] if type(value) is dict else value, str)
        }
        self.template = template_in(folder, self.special_tokens)
        marked = {number for number, token in self._plain.get_added_tokens_decoder().items() if token.special}
        self.special_ids = frozenset(marked | {self.id_of(key) for key in self.special_tokens} - {None})

    def id_of(self, special_token: str) -> int | None:
        """Of `eos_token`, for example."""
        token = self.special_tokens.get(special_token)
        return None if token is None else self._plain.token_to_id(token)

    def encode(self, texts: Sequence[Text], special: bool = True, cut: tuple[int, Side] | None = None) -> list[Any]:
        """An `Encoding` for each. `special` adds the tokens that frame a text, and `cut` limits its length."""
        if cut and cut not in self._truncating:
            (tokenizer := self._read()).enable_truncation(cut[0], direction=cut[1])
            self._truncating[cut] = tokenizer
        try:
            tokenizer = self._truncating[cut] if cut else self._plain
            return tokenizer.encode_batch_fast(list(texts), add_special_tokens=special)  # type: ignore[no-any-return]
        except TypeError:
            raise Error("the text is not valid Unicode") from None
        except Exception as error:  # the library raises nothing narrower
            raise Error(f"the tokenizer failed: {error}") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._plain.decode(list(tokens))  # type: ignore[no-any-return]

    def _read(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str((self._folder / FILE).read_text(encoding="utf-8-sig"))
        except Exception as error:
            raise Error(f"cannot read {shown(self._folder / FILE)}: {error}") from None
        # The file keeps whatever was set when it was saved.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


def why_no_tokenizer(name: str) -> str:
    return f"{name} has no assets/{FILE}; rebuild it from a model that has a tokenizer, or add one with package.files"
