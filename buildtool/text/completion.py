"""From a prompt to a stream of text."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from buildtool.errors import Error
from buildtool.loader import Model
from buildtool.loader.generation import why_no_generation
from buildtool.text.streaming import Detokenizer, StopStrings
from buildtool.text.tokenizer import Tokenizer


class TooLongError(Error):
    """An input has more tokens than the package takes."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    is_chat: bool = False

    @classmethod
    def of_text(cls, tokenizer: Tokenizer, text: str) -> Prompt:
        return cls(tokenizer.encode([text])[0].ids)

    @classmethod
    def of_chat(
        cls, tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> Prompt:
        if tokenizer.template is None:
            raise Error("this model has no chat template; give it plain text to complete")
        # The template writes the special tokens itself.
        return cls(tokenizer.encode([tokenizer.template.prompt(messages, variables or {})], special=False)[0].ids, True)


class Completion:
    """Checks a request at once, and runs it as it is iterated. A piece is empty where a token adds no text yet."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        stop_strings: Sequence[str] = (),
        ignore_eos: bool = False,
        **sampling: Any,
    ) -> None:
        if (limits := model.generation) is None:
            raise Error(why_no_generation(model.name))
        if limits.encoder_input not in ("", "input_ids"):
            raise Error(f"{model.name} takes {limits.encoder_input}, and not text")
        length = len(prompt.tokens)
        longest = limits.max_encoder_length if limits.encoder_input else limits.max_length - 1
        room = limits.max_length - (1 if limits.encoder_input else length)
        if not length:
            raise Error("the prompt has no tokens")
        if length > longest:
            raise TooLongError(f"the prompt has {length} tokens, and {model.name} takes at most {longest}")
        if (max_new_tokens or 0) > room:
            raise TooLongError(
                f"{model.name} holds {limits.max_length} tokens, which leaves {room} new ones after this prompt, "
                f"not {max_new_tokens}"
            )
        turn_end = tokenizer.id_of("eos_token") if prompt.is_chat else None
        self._ends = [] if ignore_eos else [*limits.stop, *([] if turn_end is None else [turn_end])]
        given = {limits.encoder_input or "prompt": prompt.tokens}
        self._arguments: dict[str, Any] = (
            given | sampling | {"max_new_tokens": room if max_new_tokens is None else max_new_tokens}
        )
        self._model, self._stops = model, StopStrings(stop_strings)
        self._text = Detokenizer(tokenizer, () if prompt.is_chat or limits.encoder_input else prompt.tokens)
        self.prompt_tokens, self.new_tokens = length, 0
        self.finish_reason: Literal["stop", "length"] = "length"

    def __iter__(self) -> Iterator[str]:
        with contextlib.closing(self._model.stream(stop=self._ends, **self._arguments)) as tokens:  # type: ignore[type-var]
            for token in tokens:
                self.new_tokens += 1
                if token in self._ends:
                    self.finish_reason = "stop"
                    break
                yield self._stops.add(self._text.add(token))
                if self._stops.has_stopped:
                    break
        if not self._stops.has_stopped:
            yield self._stops.add(self._text.rest(), is_last=True)
        if self._stops.has_stopped:
            self.finish_reason = "stop"
