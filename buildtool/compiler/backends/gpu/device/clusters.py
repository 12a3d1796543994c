# mypy: ignore-errors
"""Split-K within a thread block cluster, as a reduce-scatter through distributed shared memory.

Each block has a room at the end of its shared memory: a tile of sums, and then an mbarrier. Every block of the cluster
sends it their sums for its own rows. Triton knows nothing of all this, so it is inline PTX.
"""

import triton
import triton.language as tl


@triton.jit
def open_room(BYTES: tl.constexpr):
    """Returns the address of the mbarrier, which then expects that many bytes of sums."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 size, thread; .reg .pred first;
        mov.u32 $0, global_smem; mov.u32 size, %dynamic_smem_size; add.u32 $0, $0, size; sub.u32 $0, $0, 8;
        mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
        @first mbarrier.init.shared::cta.b64 [$0], 1;
        @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;
        fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed.aligned; }""",
        "=r,r",
        [BYTES],
        tl.int32,
        False,
        1,
    )


@triton.jit
def send(blocks, barrier, addresses, a, b, c, d):
    """Waits until every block has opened its room, and stores four sums at each address."""
    tl.inline_asm_elementwise("barrier.cluster.wait.aligned; // $0", "=r", [], tl.int32, False, 1)
    tl.inline_asm_elementwise(
        """{ .reg .b32 barrier, address;
        mapa.shared::cluster.u32 barrier, $2, $1; mapa.shared::cluster.u32 address, $3, $1;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [address], {$4, $5, $6, $7}, [barrier];
        } // $0""",
        "=r,r,r,r,r,r,r,r",
        [blocks, barrier, addresses, a, b, c, d],
        tl.int32,
        False,
        1,
    )


@triton.jit
def await_sums(barrier):
    """Returns its argument, so that no load from the room can move before it."""
    return tl.inline_asm_elementwise(
        """{ .reg .pred done;
        again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], 0; @!done bra again;
        mov.u32 $0, $1; }""",
        "=r,r",
        [barrier],
        tl.int32,
        False,
        1,
    )


@triton.jit
def receive(addresses):
    code: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(
        code, "=r,=r,=r,=r,r", [addresses], (tl.int32, tl.int32, tl.int32, tl.int32), True, 1
    )


@triton.jit
def _pairs(x):
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _quads(x):
    even, odd = _pairs(x)
    a, c = _pairs(even)
    b, d = _pairs(odd)
    return a, b, c, d


@triton.jit
def _interleaved(even, odd):
    return tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))


@triton.jit
def _shuffled(x, SIDE: tl.constexpr):
    """Of each 16 columns, wgmma leaves a thread two pairs. A SIDE of 2 brings them together, and 4 parts them again."""
    pieces = tl.reshape(x, (x.shape[0], x.shape[1] // 16, SIDE, 8 // SIDE, 2))
    return tl.reshape(tl.permute(pieces, (0, 1, 3, 2, 4)), (x.shape[0], x.shape[1]))


@triton.jit
def _offset(row, columns, quad, ROWS: tl.constexpr):
    """In one block's part of a room. A warp then sends whole lines, and reads without bank conflicts."""
    return (columns // 16 * ROWS + (row ^ columns // 16 & 1)) * 64 + quad * 16


@triton.jit
def _part_at(addresses, DTYPE: tl.constexpr):
    a, b, c, d = receive(addresses)
    return _interleaved(_interleaved(a, c), _interleaved(b, d)).to(DTYPE, bitcast=True)


@triton.jit
def reduce_scatter(sums, rows, columns, own_rows, own_columns, split, barrier, ROOM: tl.constexpr):
    """The totals of the block's own rows, always added in the same order. All positions count from zero."""
    OWN: tl.constexpr = own_rows.shape[0]
    PART: tl.constexpr = 4 * OWN * sums.shape[1]
    blocks = _quads(_shuffled(tl.broadcast(rows // OWN, sums)[0], 2))[0]
    offsets = _quads(_shuffled(_offset(rows % OWN, columns, columns % 8 // 2, OWN), 2))[0]
    a, b, c, d = _quads(_shuffled(sums, 2))
    send(blocks, barrier, barrier + 8 - ROOM + split.to(tl.int32) * PART + offsets, a, b, c, d)

    addresses = await_sums(barrier) + 8 - ROOM + _quads(_offset(own_rows, own_columns, own_columns % 16 // 4, OWN))[0]
    totals = _part_at(addresses, sums.dtype)
    for other in tl.static_range(1, sums.shape[0] // OWN):
        totals += _part_at(addresses + other * PART, sums.dtype)
    return _shuffled(totals, 4)
