"""The encoder of an encoder-decoder: what it takes, and how many keys it leaves for cross-attention."""

from __future__ import annotations

import bisect
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.generation.interface import CannotGenerate
from buildtool.errors import CompileError

_DEFAULT_LENGTH = 2048
_LIMITS = "max_encoder_position_embeddings", "max_source_positions", "max_position_embeddings"


class Encoder:
    """It takes tokens, with a key for each, or one tensor of a fixed shape."""

    def __init__(self, model: Any, max_length: int | None) -> None:
        config, self.input = getattr(model.get_encoder(), "config", model.config), model.main_input_name
        self.token_limit = 0
        self.shape: tuple[int, ...] = ()  # without the batch
        if self.input == "input_ids":
            self.token_limit = embedded_tokens(model, model.get_encoder())
            own = next(filter(None, (getattr(config, name, None) for name in _LIMITS)), _DEFAULT_LENGTH)
            self.shape = (max_length or min(own, _DEFAULT_LENGTH),)
        elif self.input == "input_features" and hasattr(config, "num_mel_bins"):
            self.shape = config.num_mel_bins, 2 * config.max_source_positions
        elif self.input == "pixel_values" and (size := getattr(config, "image_size", None)):
            self.shape = getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
        else:
            raise CannotGenerate(model, f"its encoder takes {self.input}, whose shape its config does not fix")
        if max_length and not self.token_limit:
            raise CompileError(f"generate.max_encoder_length: leave it out, since {self.input} has a fixed shape")
        output = encoded(model, example := self.example(7))
        self._kind, self._width = type(output), output[0].shape[2]
        self.max_length: int = self.shape[0] if self.token_limit else output[0].shape[1]  # in keys
        if self.token_limit and output[0].shape[1] != example.shape[1]:
            raise CannotGenerate(model, "its encoder does not give one vector for each token")
        if self.token_limit and self.max_length > own:
            self._require_every_position(model)

    def example(self, tokens: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        if self.token_limit:
            return torch.randint(self.token_limit, (1, min(tokens, self.shape[0])), generator=generator)
        return torch.randn(1, *self.shape, generator=generator)

    def blank(self, sequences: int, length: int) -> Any:
        """An output for the decoder to make keys from, where nothing reads them."""
        return self._kind(last_hidden_state=torch.zeros(sequences, length, self._width))

    def _require_every_position(self, model: Any) -> None:
        def fails(tokens: int) -> bool:
            try:
                encoded(model, self.example(tokens))
            except (IndexError, RuntimeError):
                return True
            return False

        if fails(self.max_length):
            most = bisect.bisect_left(range(1, self.max_length), True, key=fails)
            raise CompileError(
                f"generate.max_encoder_length: set it to {most} or less; the encoder has no more positions"
            )


def encoded(model: Any, source: Tensor) -> Any:
    return model.get_encoder()(**{model.main_input_name: source}, return_dict=True)


def embedded_tokens(model: Any, part: Any) -> int:
    """The two parts of an encoder-decoder may have different vocabularies."""
    try:
        return len(part.get_input_embeddings().weight)
    except (AttributeError, NotImplementedError):
        return len(model.get_input_embeddings().weight)
