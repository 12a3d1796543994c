# mypy: ignore-errors
"""Chooses a token for each row of logits, by the rules of runtime/sampling.c, with one block and no sorting.

An earlier kernel leaves the largest logit of each segment of a row, so only segments that can matter are read.
Top-k bisects for its threshold. Top-p is rejection sampling, as in FlashInfer: a draw that is not in the nucleus
rules out every token that is no likelier.
"""

import triton
import triton.language as tl


@triton.jit
def _ordered(bits):
    """Between a float's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _ranks(x):
    return _ordered((x + 0.0).to(tl.int32, bitcast=True))


@triton.jit
def _listed(row, listed, first, count, LIMIT: tl.constexpr, SEGMENT: tl.constexpr, TILE: tl.constexpr):
    """The logits of a tile of the `count` listed segments."""
    at = first + tl.arange(0, TILE)[:, None]
    tokens = tl.load(listed + at, at < count, 0) * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    return tl.load(row + tokens, (at < count) & (tokens < LIMIT), float("-inf"))


@triton.jit
def _weights(logits, least, top, temperature):
    return tl.where(_ranks(logits) >= least, tl.exp((logits - top) / temperature), 0.0)


@triton.jit
def _weigh(row, listed, count, masses, least, top, temperature, SIZES: tl.constexpr):
    """Leaves in `masses`, and returns, the weight of each listed segment's logits from the rank `least` up."""
    LIMIT: tl.constexpr = SIZES[0]
    SEGMENT: tl.constexpr = SIZES[1]
    ROOM: tl.constexpr = SIZES[2]
    TILE: tl.constexpr = SIZES[3]
    tl.debug_barrier()
    first = count * 0
    while first < count:
        weights = _weights(_listed(row, listed, first, count, LIMIT, SEGMENT, TILE), least, top, temperature)
        tl.store(masses + first + tl.arange(0, TILE), tl.sum(weights, 1))
        first += TILE
    tl.debug_barrier()
    return tl.load(masses + tl.arange(0, ROOM), tl.arange(0, ROOM) < count, 0.0)


@triton.jit
def _drawn(weights, uniform):
    """A position, with a chance in proportion to its weight."""
    at, sums = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0)
    passed = (weights > 0) & (sums > uniform * tl.max(sums, 0))
    return tl.minimum(tl.min(tl.where(passed, at, weights.shape[0]), 0), tl.max(tl.where(weights > 0, at, 0), 0))


@triton.jit
def _uniform(seed, number):
    """SplitMix64."""
    x = seed + number.to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return (x >> 40).to(tl.float32) * (1 / 16777216)


@triton.jit
def _between(low, high):
    return (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _sampled(row, maxima, top, settings, listed, masses, SIZES: tl.constexpr):
    LIMIT: tl.constexpr = SIZES[0]
    SEGMENT: tl.constexpr = SIZES[1]
    ROOM: tl.constexpr = SIZES[2]
    TILE: tl.constexpr = SIZES[3]
    temperature = tl.maximum(tl.load(settings).to(tl.float32, bitcast=True), 1e-30)
    top_p, top_k = tl.load(settings + 1).to(tl.float32, bitcast=True), tl.load(settings + 2)
    seed = tl.load(settings + 4).to(tl.uint32).to(tl.uint64) | tl.load(settings + 5).to(tl.uint32).to(tl.uint64) << 32

    # Below this a weight is zero in fp32. The k-th largest of the segments' maxima is a bound too.
    least, ranks = _ranks(tl.maximum(top - 104.0 * temperature, -3.4028234e38)), _ranks(maxima)
    high = tl.where(top_k > 0, _ranks(top) + 1, least)
    while least + 1 < high:
        middle = _between(least, high)
        found = tl.sum((ranks >= middle).to(tl.int32), 0)
        least, high = tl.where(found >= top_k, middle, least), tl.where(found <= top_k, middle, high)
    matters = (ranks >= least).to(tl.int32)
    count = tl.sum(matters, 0)
    tl.store(listed + tl.cumsum(matters, 0) - 1, tl.arange(0, ROOM), matters != 0)
    tl.debug_barrier()

    high = tl.where(top_k > 0, _ranks(top) + 1, least)
    while least + 1 < high:
        middle, first, counts = _between(least, high), count * 0, tl.zeros((TILE, SEGMENT), tl.int32)
        while first < count:
            counts += (_ranks(_listed(row, listed, first, count, LIMIT, SEGMENT, TILE)) >= middle).to(tl.int32)
            first += TILE
        found = tl.sum(counts)
        least, high = tl.where(found >= top_k, middle, least), tl.where(found <= top_k, middle, high)

    shares = _weigh(row, listed, count, masses, least, top, temperature, SIZES)
    nucleus, token, draws = top_p * tl.sum(shares, 0), count * 0 - 1, count * 0
    while token < 0:
        first = tl.load(listed + _drawn(shares, _uniform(seed, draws))) * SEGMENT
        logits = tl.load(row + first + tl.arange(0, SEGMENT), first + tl.arange(0, SEGMENT) < LIMIT, float("-inf"))
        token = first + _drawn(_weights(logits, least, top, temperature), _uniform(seed, draws + 1))
        if (top_p > 0) & (top_p < 1):
            least, draws = _ranks(tl.load(row + token)) + 1, draws + 2
            shares = _weigh(row, listed, count, masses, least, top, temperature, SIZES)
            token = tl.where(tl.sum(shares, 0) < nucleus, token, -1)
    return token


@triton.jit
def sample(number, logits, maxima, draws, listed, masses, tokens, WIDTH: tl.constexpr, SIZES: tl.constexpr):
    """SIZES: the tokens that may be chosen, those in a segment, a power of two of segments, and those in a tile."""
    LIMIT: tl.constexpr = SIZES[0]
    SEGMENT: tl.constexpr = SIZES[1]
    ROOM: tl.constexpr = SIZES[2]
    SEGMENTS: tl.constexpr = (LIMIT + SEGMENT - 1) // SEGMENT
    row, settings, at = logits + number.to(tl.int64) * WIDTH, draws + number * 6, tl.arange(0, ROOM)
    temperature = tl.load(settings).to(tl.float32, bitcast=True)
    largest = tl.load(maxima + number * SEGMENTS + at, at < SEGMENTS, float("-inf"))
    top = tl.max(tl.where(largest == largest, largest, float("inf")), 0)
    token = number * 0 - 1
    if tl.abs(top) < float("inf"):
        if temperature > 0:
            token = _sampled(row, largest, top, settings, listed + number * ROOM, masses + number * ROOM, SIZES)
        else:
            within = tl.min(tl.where(largest == top, at, ROOM), 0) * SEGMENT + tl.arange(0, SEGMENT)
            token = tl.min(tl.where(tl.load(row + within, within < LIMIT, float("-inf")) == top, within, LIMIT), 0)
    tl.store(tokens + number, token)
