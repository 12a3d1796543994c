"""Replaces, while tracing, the parts of torch and torchvision that export cannot follow."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from unittest.mock import patch

import torch

from buildtool.compiler.frontend.capture.dynamic_arguments import DynamicArguments
from buildtool.compiler.frontend.capture.python_loops import LoopTracing, marked_loops, unrolled_loops
from buildtool.compiler.frontend.capture.python_numbers import symbolic_numbers
from buildtool.compiler.frontend.capture.recurrent_layers import whole_recurrent_layers


@contextlib.contextmanager
def stand_ins(model: torch.nn.Module, differentiates: bool, loops: LoopTracing) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        if loops == "unrolled":
            stack.enter_context(unrolled_loops())
        if loops == "rolled":
            stack.enter_context(symbolic_numbers(model))
            stack.enter_context(DynamicArguments())
        if not differentiates:  # only an unrolled layer has gradients
            stack.enter_context(whole_recurrent_layers())
            stack.enter_context(marked_loops() if loops == "rolled" else contextlib.nullcontext())
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            # Models import the function by name, so only its code can be replaced.
            stack.callback(setattr, boxes.batched_nms, "__code__", boxes.batched_nms.__code__)
            boxes.batched_nms.__code__ = _batched_nms.__code__
        yield


def _batched_nms(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """torchvision's branches on the number of boxes, and loops over their classes."""
    return torch.ops.buildtool.batched_nms(boxes, scores, idxs, iou_threshold)
