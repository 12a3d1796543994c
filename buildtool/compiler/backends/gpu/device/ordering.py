# mypy: ignore-errors
"""Sorts, scans and histograms. Their tensors are dense."""

import triton
import triton.language as tl

from buildtool.compiler.backends.gpu.device import triton_library as bt

LAST = tl.constexpr(2**63 - 1)
PROBES = tl.constexpr(32)


@triton.jit
def _exchanged(x, BIT: tl.constexpr):
    """Orders the pairs that differ in one bit of their row. Each column is a thread's registers."""
    pairs = tl.reshape(x, (x.shape[0] >> BIT + 1, 2, 1 << BIT, x.shape[1]))
    first, second = tl.split(tl.permute(pairs, (0, 2, 3, 1)))
    least = tl.minimum(first, second)
    return tl.reshape(tl.permute(tl.join(least, first ^ second ^ least), (0, 3, 1, 2)), x.shape)


@triton.jit
def _merged(x, BITS: tl.constexpr, HELD_BITS: tl.constexpr = 4):
    """Sorts each bitonic run of 2^BITS items. They move between threads once for every HELD_BITS steps."""
    for top in tl.static_range(BITS, 0, -HELD_BITS):
        x = _steps(x, max(top - HELD_BITS, 0), top, 1 << HELD_BITS)
    return x


@triton.jit
def _steps(x, LOW: tl.constexpr, TOP: tl.constexpr, HELD: tl.constexpr):
    OUTER: tl.constexpr = x.numel // HELD >> LOW
    held = tl.reshape(tl.permute(tl.reshape(x, (OUTER, HELD, 1 << LOW)), (1, 0, 2)), (HELD, x.numel // HELD))
    for bit in tl.static_range(TOP - LOW - 1, -1, -1):
        held = _exchanged(held, bit)
    return tl.reshape(tl.permute(tl.reshape(held, (HELD, OUTER, 1 << LOW)), (1, 0, 2)), x.shape)


@triton.jit
def sort_tiles(block, items, runs, rows, length, HEIGHT: tl.constexpr, BITS: tl.constexpr):
    """A bitonic sort of each tile of a row. Runs that should fall are inverted while they are merged."""
    TILE: tl.constexpr = 1 << BITS
    tiles = (length + TILE - 1) // TILE
    row = (block // tiles).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    at = block % tiles * TILE + tl.arange(0, TILE)[None, :]
    real = (row < rows) & (at < length)
    x = tl.load(items + row * length + at, real, LAST)
    for bits in tl.static_range(1, BITS + 1):
        inverted = -(tl.arange(0, TILE)[None, :] >> bits & 1).to(tl.int64)
        x = _merged(x ^ inverted, bits) ^ inverted
    tl.store(runs + row * length + at, x, real)


@triton.jit
def merge_runs(block, runs, merged, length, RUN: tl.constexpr, BITS: tl.constexpr):
    """One tile of two merged runs. Merge Path, with many probes at once, finds where it starts in each of them."""
    TILE: tl.constexpr = 1 << BITS
    tiles = (length + TILE - 1) // TILE
    first = block % tiles * TILE
    start, row = first // RUN // 2 * 2 * RUN, (block // tiles).to(tl.int64) * length
    left, before = runs + row + start, first - start
    lefts, rights = tl.minimum(length - start, RUN), tl.maximum(tl.minimum(length - start - RUN, RUN), 0)
    low, high = tl.maximum(before - rights, 0), tl.minimum(before, lefts)
    while low < high:
        step = (high - low + PROBES - 1) // PROBES
        probes = low + tl.arange(0, PROBES) * step
        mine, theirs = tl.load(left + probes, probes < high), tl.load(left + RUN + before - 1 - probes, probes < high)
        passed = tl.sum(((probes < high) & (mine <= theirs)).to(tl.int32), 0)
        low, high = tl.maximum(low + (passed - 1) * step + 1, low), tl.minimum(low + passed * step, high)
    at = tl.arange(0, TILE)
    backwards = before - low + TILE - 1 - at
    rising, falling = (
        tl.load(left + low + at, low + at < lefts, LAST),
        tl.load(left + RUN + backwards, backwards < rights, LAST),
    )
    tl.store(merged + row + first + at, _merged(tl.minimum(rising, falling), BITS), first + at < length)


@triton.jit
def _log_add(a, b):
    larger = bt.maximum(a, b)
    return tl.where(tl.abs(larger) == float("inf"), larger, larger + bt.libdevice.log1p(tl.exp(-tl.abs(a - b))))


@triton.jit
def _combined(a, b, OP: tl.constexpr):
    if OP == "add":
        return a + b
    elif OP == "mul":
        return a * b
    elif OP == "max":
        return bt.maximum(a, b)
    elif OP == "min":
        return bt.minimum(a, b)
    else:
        return _log_add(a, b)


@triton.jit
def _scanned(x, OP: tl.constexpr):
    if OP == "add" and x.dtype == tl.float32:  # Triton does not say in which order it adds
        return tl.cumsum(x.to(tl.float64), 1).to(x.dtype)
    elif OP == "add":
        return tl.cumsum(x, 1).to(x.dtype)
    elif OP == "mul":
        return tl.cumprod(x, 1)
    elif OP == "max":
        return tl.associative_scan(x, 1, bt.maximum)
    elif OP == "min":
        return tl.associative_scan(x, 1, bt.minimum)
    else:
        return tl.associative_scan(x, 1, _log_add)


@triton.jit
def scan_tiles(block, x, y, earlier, lines, length, inner, OP: tl.constexpr, SHAPE: tl.constexpr, STAGE: tl.constexpr):
    """Along the middle of [outer, length, inner]. With several tiles to a line, the stage "totals" leaves each one's
    last result in `y` [lines, tiles], and the stage "carry" starts from the scan of those in `earlier`. The stage
    "both" takes the totals themselves there, at most SHAPE[2] to a line.
    """
    HEIGHT: tl.constexpr = SHAPE[0]
    TILE: tl.constexpr = SHAPE[1]
    tiles = (length + TILE - 1) // TILE
    line, tile = (block // tiles).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None], block % tiles
    at = tile.to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    places, real = line // inner * length * inner + line % inner + at * inner, (line < lines) & (at < length)
    terms = tl.load(x + places, real, 0)
    results = _scanned(terms, OP)
    if STAGE == "totals" and OP == "add":
        total = tl.sum(terms.to(tl.float64) if terms.dtype == tl.float32 else terms, 1, keep_dims=True)
        tl.store(y + line * tiles + tile, total.to(terms.dtype), line < lines)
    elif STAGE == "totals":
        tl.store(y + line * tiles + at // TILE, results, real & ((at % TILE == TILE - 1) | (at == length - 1)))
    else:
        if STAGE != "whole":
            if STAGE == "carry":
                carried = tl.load(earlier + line * tiles + tile - 1, (line < lines) & (tile > 0), 0)
            else:
                other = tl.arange(0, SHAPE[2])[None, :]
                totals = _scanned(tl.load(earlier + line * tiles + other, (line < lines) & (other < tile), 0), OP)
                carried = tl.sum(tl.where(other == tile - 1, totals, 0), 1, keep_dims=True).to(results.dtype)
            results = tl.where(tile > 0, _combined(tl.broadcast_to(carried, results.shape), results, OP), results)
        tl.store(y + places, results, real)


@triton.jit
def count_bins(block, bins, counts, length, TILE: tl.constexpr, BINS: tl.constexpr):
    """Of one tile's numbers, into its own row of `counts`. Negative ones are not counted."""
    at = block.to(tl.int64) * TILE + tl.arange(0, TILE)
    found = tl.load(bins + at, at < length, -1)
    tl.store(counts + block.to(tl.int64) * BINS + tl.arange(0, BINS), tl.histogram(found, BINS, found >= 0))
