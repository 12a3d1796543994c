"""The gate's cases for generation. Eager runs the model as it was loaded, on whole sequences and with no cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.generation.decoder import logits_at
from buildtool.compiler.frontend.generation.encoder import encoded as encoder_output
from buildtool.compiler.frontend.generation.steps import Steps
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.compiler.ir.graph import PAGE
from buildtool.compiler.options import TensorInput
from buildtool.formats.generation import GENERATE
from buildtool.reference.cases import Case
from buildtool.reference.generation import INPUTS, CaseMaker, context_lengths, encoder_inputs


def _expected_logits(model: Any, context: Tensor, scored: Tensor, decoded: Tensor, encoded: Tensor) -> Tensor:
    lengths, ends = context_lengths(*context.shape), torch.cat([scored, decoded], 1)
    beside = [{"encoder_outputs": encoder_output(model, row[None])} for row in encoder_inputs(encoded)]
    # The first may be far longer than the others.
    batches = [range(row, row + 1) for row in range(len(lengths))] if beside else [range(1), range(1, len(lengths))]
    results = []
    for rows in filter(None, batches):
        # Padding on the right cannot reach the tokens before it.
        sequences = [torch.cat([context[row, : lengths[row]], ends[row]]) for row in rows]
        tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        first, inputs = min(lengths[row] for row in rows), beside[rows[0] % len(beside)] if beside else {}
        logits = logits_at(model, tokens, torch.arange(first, tokens.shape[1]), **inputs)
        results += [each[lengths[row] - first :][: ends.shape[1]] for row, each in zip(rows, logits, strict=True)]
    return torch.stack(results)


WHOLE_SEQUENCES = EntryRequest(
    GENERATE,
    GENERATE,
    tuple(TensorInput(name, "int64", ()) for name in INPUTS),
    outputs=("logits",),
    function=_expected_logits,
)


def generation_cases(steps: Steps, seed: int) -> list[Case]:
    """The shortest; mixed lengths through over a page of steps; and a full step beyond a chunk and every window."""
    longest = max([steps.chunk, *(layer.window or layer.chunk for layer in steps.decoder.layers)]) + PAGE + 7
    shapes = (
        (1, 0, 1, 1, 1),
        (min(3, steps.max_sequences), PAGE + 13, 5, PAGE + 4, 2 * PAGE + 5),
        (steps.max_sequences, longest, 2, 3, longest),
    )
    return [CaseMaker.of(steps.generation).case(seed + number, *shape) for number, shape in enumerate(shapes)]
