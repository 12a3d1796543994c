"""The kernel with which a GPU chooses tokens, against transformers' own filters."""

import contextlib
import math
from pathlib import Path

import pytest
import torch
import transformers

from buildtool.compiler.backends import gpu
from buildtool.compiler.backends.gpu.compiling.worker import load_kernel
from buildtool.compiler.toolchain.triton_internals import quick_interpreter
from compiler.interpreter import device_functions, load_module

ON_GPU = torch.cuda.is_available()
WIDTH, LIMIT, SEGMENT, ROOM = 700, 690, 32, 32
CALLER = f"""
@triton.jit
def caller(logits, maxima, draws, listed, masses, tokens):
    sample(tl.program_id(0), logits, maxima, draws, listed, masses, tokens, {WIDTH}, {LIMIT, SEGMENT, ROOM, 8})
"""


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    path = tmp_path_factory.mktemp("sampling") / "caller.py"
    path.write_text(Path(gpu.__path__[0], "device", "sampling.py").read_text() + CALLER)
    kernel = load_kernel(str(path), "caller") if ON_GPU else device_functions() and load_module("caller", path).caller

    def choose(logits, count, temperature=0.0, top_k=0, top_p=0.0):
        draws = torch.randint(-(2**31), 2**31, (count, 6), generator=torch.Generator().manual_seed(0)).int()
        draws[:, :2], draws[:, 2] = torch.tensor([temperature, top_p]).view(torch.int32), top_k
        maxima = torch.stack([part.max() for part in logits[:LIMIT].split(SEGMENT)])
        rooms = torch.zeros(count, ROOM).int(), torch.zeros(count, ROOM), torch.zeros(count).int()
        tensors = [x.cuda() if ON_GPU else x for x in (logits.repeat(count, 1), maxima.repeat(count, 1), draws, *rooms)]
        with contextlib.nullcontext() if ON_GPU else quick_interpreter():
            kernel[(count,)](*tensors)
        return tensors[-1].cpu().long()

    return choose


def some_logits():
    logits = 3 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(1)) - 8
    logits[100:200], logits[LIMIT:] = -math.inf, 100
    logits[[300, 301, 302, LIMIT - 1]] = torch.tensor([0.5, 0.25, -0.0, 1])
    return logits


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.5, 0, 0.0), (3.0, 5, 1.0), (50.0, 40, 0.0), (1.0, 0, 0.6), (4.0, 12, 0.5)]
)
def test_draws_follow_the_distribution(choose, temperature, top_k, top_p):
    logits, count = some_logits(), 50_000 if ON_GPU else 24
    scores = logits[None, :LIMIT] / temperature
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = transformers.TopPLogitsWarper(top_p)(None, scores) if top_p else scores
    chances, order = scores[0].softmax(0).sort(descending=True)
    found = choose(logits, count, temperature, top_k, top_p).bincount(minlength=LIMIT)[order] / count
    assert not found[chances == 0].any()
    assert (found - chances).cumsum(0).abs().max() < 1.95 / math.sqrt(count)  # Kolmogorov-Smirnov, at 0.1%


def test_greedy_and_degenerate_draws(choose):
    logits = some_logits()
    logits[[70, 71, 400]] = 20
    assert choose(logits, 1).item() == 70
    logits[400] = 21
    for settings in ({"temperature": 1e-44}, {"temperature": 9.0, "top_k": 1}, {"temperature": 9.0, "top_p": 1e-9}):
        assert choose(logits, 2, **settings).tolist() == [400, 400]
    assert logits[choose(logits, 4, 1e37, 100_000)].isfinite().all()
    for spoiled in (logits.index_fill(0, torch.tensor([9]), math.nan), torch.full((WIDTH,), -math.inf)):
        assert choose(spoiled, 1).item() == choose(spoiled, 1, 1.0, 5, 0.5).item() == -1
