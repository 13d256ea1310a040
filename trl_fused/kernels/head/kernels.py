"""Triton kernels of the head. `backend.py` defines what they compute."""

import triton
import triton.language as tl

from trl_fused.kernels.head import backend

LOG2E = tl.constexpr(backend.LOG2E)
MASKED = tl.constexpr(backend.MASKED)
HEADROOM = tl.constexpr(backend.HEADROOM)
GROUP = tl.constexpr(16)


@triton.jit
def _base2_logits(projection: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        return (1.0 - 2.0 / (tl.exp2(projection * (2.0 * LOG2E * scale / cap)) + 1.0)) * (cap * LOG2E)
    else:
        return projection * (scale * LOG2E)


@triton.jit
def _tile(
    hidden: tl.tensor,
    weight: tl.tensor,
    exps: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    shift: tl.tensor,
    parts: tl.tensor,
    row_tile: int,
    column_tile: int,
    n: int,
    width: int,
    start: int,
    exps_stride: int,
    scale: float,
    cap: float,
    H: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
    DOT: tl.constexpr,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    PARTS: tl.constexpr,
    STORE: tl.constexpr,
) -> None:
    rows = row_tile * BM + tl.arange(0, BM)
    columns = column_tile * BN + tl.arange(0, BN)
    live = rows < n
    projection = tl.zeros((BM, BN), tl.float32)
    if TMA:
        for k in range(0, H, BK):
            left, right = hidden.load([row_tile * BM, k]), weight.load([column_tile * BN, k])
            projection = tl.dot(left, right.T, projection, input_precision=DOT)
    else:
        # Rows and columns past the edge wrap around, which spares the loop their masks.
        depth = tl.arange(0, BK)
        lefts = hidden + (rows % n).to(tl.int64)[:, None] * H + depth[None, :]
        rights = weight + (columns % width).to(tl.int64)[None, :] * H + depth[:, None]
        for k in range(0, H, BK):
            if H % BK == 0:
                left, right = tl.load(lefts + k), tl.load(rights + k)
            else:
                left = tl.load(lefts + k, depth[None, :] < H - k, 0.0)
                right = tl.load(rights + k, depth[:, None] < H - k, 0.0)
            projection = tl.dot(left, right, projection, input_precision=DOT)
    if BIASED:
        projection += tl.maximum(tl.load(bias + columns, columns < width, 0.0).to(tl.float32), MASKED)[None, :]
    u = _base2_logits(projection, scale, cap, CAPPED)
    if CAPPED:
        ratio = u * (1.0 / (cap * LOG2E))
        slope = 1.0 - ratio * ratio

    if PARTS > 0:
        own = parts + tl.cast(column_tile, tl.int64) * PARTS * n + rows  # parts is [column tiles, PARTS, n]
    if PARTS > 2:
        # TMA reads zeros past the edge.
        tl.store(own + 3 * n, tl.sum(u if TMA else tl.where(columns[None, :] < width, u, 0.0), 1), live)
    target = (tl.load(targets + rows, live, 0) - start).to(tl.int32)
    u = tl.where(tl.arange(0, BN)[None, :] != (target - column_tile * BN)[:, None], u, MASKED)
    if (column_tile + 1) * BN > width:
        u = tl.where(columns[None, :] < width, u, MASKED)

    if PARTS > 0:
        top = tl.max(u, 1)
        base = tl.ceil(top)
        u -= base[:, None]
        powers = tl.exp2(u)
        tl.store(own, top, live)
        tl.store(own + n, tl.sum(powers, 1), live)
        if PARTS > 2:
            tl.store(own + 2 * n, tl.sum(powers * u, 1), live)
        if PARTS > 4:
            tl.store(own + 4 * n, tl.sum(powers * powers, 1), live)
        if STORE:
            powers *= tl.exp2(tl.minimum(base - tl.load(shift + rows, live, 0.0), HEADROOM + 2.0))[:, None]
    else:
        powers = tl.exp2(u - tl.load(shift + rows, live, -MASKED)[:, None])
    if STORE:
        if CAPPED:
            powers *= slope
        if TMA:
            exps.store([row_tile * BM, column_tile * BN], powers.to(exps.dtype))
        else:
            # The buffer's rows are padded to whole tiles, so the columns need no mask.
            place = exps + rows.to(tl.int64)[:, None] * exps_stride + columns[None, :]
            tl.store(place, powers.to(exps.dtype.element_ty), live[:, None])


@triton.jit(do_not_specialize=["n", "width", "start"])
def project(
    hidden: tl.tensor,
    weight: tl.tensor,
    exps: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    shift: tl.tensor,
    parts: tl.tensor,
    raised: tl.tensor,
    n: int,
    width: int,
    start: int,
    exps_stride: int,
    scale: float,
    cap: float,
    H: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
    DOT: tl.constexpr,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    PARTS: tl.constexpr,
    STORE: tl.constexpr,
    REPAIR: tl.constexpr,
) -> None:
    """Multiplies tiles of hidden @ weight.T, and writes PARTS totals per row and tile, the exponentials, or both.

    With REPAIR, only rows whose shift was raised are written again. Otherwise the launch ends at once, which
    guards against overflow without the host having to ask whether there was any.
    """
    row_tiles, column_tiles = tl.cdiv(n, BM), tl.cdiv(width, BN)
    if REPAIR:
        rows = tl.program_id(0) * BM + tl.arange(0, BM)
        if tl.max(tl.load(raised + rows, rows < n, 0)) > 0:
            for column_tile in range(tl.program_id(1), column_tiles, tl.num_programs(1)):
                _tile(hidden, weight, exps, bias, targets, shift, parts, tl.program_id(0), column_tile, n, width, start,
                      exps_stride, scale, cap, H, BM, BN, BK, TMA, DOT, BIASED, CAPPED, PARTS, STORE)  # fmt: skip
    else:
        for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=TMA):
            # Programs that run together cover GROUP row tiles, whose hidden states then stay in L2.
            first = tile // (column_tiles * GROUP) * GROUP
            size, place = tl.minimum(row_tiles - first, GROUP), tile % (column_tiles * GROUP)
            _tile(hidden, weight, exps, bias, targets, shift, parts, first + place % size, place // size, n, width,
                  start, exps_stride, scale, cap, H, BM, BN, BK, TMA, DOT, BIASED, CAPPED, PARTS, STORE)  # fmt: skip


@triton.jit(do_not_specialize=["n", "tiles"])
def fold(
    parts: tl.tensor,
    totals: tl.tensor,
    shift: tl.tensor,
    raised: tl.tensor,
    product: tl.tensor,
    n: int,
    tiles: int,
    H: tl.constexpr,
    PARTS: tl.constexpr,
    RESCALE: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Adds the tiles' totals to the rows', and raises the shift of rows whose exponentials grow too large."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < n
    top = tl.load(totals + rows, live, 0.0).to(tl.float32)
    mass, moment = tl.load(totals + n + rows, live, 0.0), tl.load(totals + 2 * n + rows, live, 0.0)
    total, squares = tl.load(totals + 3 * n + rows, live, 0.0), tl.load(totals + 4 * n + rows, live, 0.0)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)
        own = parts + tile.to(tl.int64)[:, None] * PARTS * n + rows[None, :]
        inside = (tile < tiles)[:, None] & live[None, :]
        tops = tl.load(own, inside, MASKED)
        before = tl.ceil(top)
        top = tl.maximum(top, tl.max(tops, 0))
        drop, drops = before - tl.ceil(top), tl.ceil(tops) - tl.ceil(top)[None, :]
        decay, decays = tl.exp2(drop), tl.exp2(drops)
        masses = tl.load(own + n, inside, 0.0)
        if PARTS > 2:
            moments = (tl.load(own + 2 * n, inside, 0.0) + masses * drops) * decays
            moment = (moment + mass * drop) * decay + tl.sum(moments, 0)
            total += tl.sum(tl.load(own + 3 * n, inside, 0.0), 0)
        if PARTS > 4:
            squares = squares * decay * decay + tl.sum(tl.load(own + 4 * n, inside, 0.0) * decays * decays, 0)
        mass = mass * decay + tl.sum((masses * decays).to(tl.float64), 0)
    tl.store(totals + rows, top, live)
    tl.store(totals + n + rows, mass, live)
    tl.store(totals + 2 * n + rows, moment, live)
    tl.store(totals + 3 * n + rows, total, live)
    tl.store(totals + 4 * n + rows, squares, live)

    old = tl.load(shift + rows, live, 0.0)
    over = live & (top - old > HEADROOM)
    # Several warps hold each row, and all must read its shift before one writes it.
    tl.debug_barrier()
    tl.store(shift + rows, top, over)
    tl.store(raised + rows, over.to(tl.int32), live)
    if RESCALE:  # noqa: SIM102 (the outer test is settled at compile time)
        if tl.max(over.to(tl.int32)) > 0:
            for k in range(0, H, 64):
                depth = k + tl.arange(0, 64)
                place = product + rows.to(tl.int64)[:, None] * H + depth[None, :]
                changed = over[:, None] & (depth < H)[None, :]
                tl.store(place, tl.load(place, changed, 0.0) * tl.exp2(tl.minimum(old - top, 0.0))[:, None], changed)


@triton.jit
def target_logit(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    depth_stride: tl.constexpr,
    scale: float,
    cap: float,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    terms = tl.zeros((BLOCK,), tl.float32)
    for k in range(0, H, BLOCK):
        depth = k + tl.arange(0, BLOCK)
        left = tl.load(hidden + row * H + depth, depth < H, 0.0)
        right = tl.load(weight + target * row_stride + depth.to(tl.int64) * depth_stride, depth < H, 0.0)
        terms += left.to(tl.float32) * right.to(left.dtype).to(tl.float32)
    projection = tl.sum(terms)
    if BIASED:
        projection += tl.load(bias + target).to(tl.float32)
    tl.store(out + row, _base2_logits(projection, scale, cap, CAPPED))


@triton.jit
def hidden_grad(
    product: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    own: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    depth_stride: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    depth = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = weight + tl.load(targets + row) * row_stride + depth.to(tl.int64) * depth_stride
    target = tl.load(place, depth < H, 0.0).to(PRECISION).to(tl.float32)
    summed = tl.load(product + row * H + depth, depth < H, 0.0) + tl.load(own + row) * target
    tl.store(out + row * H + depth, (tl.load(factor + row) * summed).to(out.dtype.element_ty), depth < H)
