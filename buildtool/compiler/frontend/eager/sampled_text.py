"""Text that a generating model writes for itself, for where there is no real text to measure it on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.generation.decoder import logits_at
from buildtool.compiler.frontend.generation.encoder import encoded
from buildtool.compiler.frontend.tensors import to_torch
from buildtool.compiler.ir.graph import Generation
from buildtool.reference.generation import CaseMaker

_SEQUENCES, _LENGTH, _ROUNDS = 4, 64, 3


class SampledText:
    """It starts at random. Each round draws every token anew from what the model predicts there, all in one call."""

    def __init__(self, model: Any, generation: Generation, seed: int) -> None:
        case = CaseMaker.of(generation).case(seed, _SEQUENCES, _LENGTH, 0, 0, _LENGTH)
        given = {name: to_torch(tensor) for name, tensor in case.tensors().items()}
        self._model, self._source = model, given["encoded"]
        self._tokens = given["context"][: len(self._source) or _SEQUENCES]
        generator = torch.Generator().manual_seed(seed)
        for _ in range(_ROUNDS):
            chances = self.log_probabilities()[:, :-1, : generation.token_limit].softmax(-1).nan_to_num(1)
            drawn = chances.flatten(0, 1).multinomial(1, generator=generator).view(chances.shape[:2])
            self._tokens = torch.cat([self._tokens[:, :1], drawn], 1)

    @torch.no_grad()
    def log_probabilities(self) -> Tensor:
        beside = {"encoder_outputs": encoded(self._model, self._source)} if len(self._source) else {}
        return logits_at(self._model, self._tokens, None, **beside).float().log_softmax(-1)
