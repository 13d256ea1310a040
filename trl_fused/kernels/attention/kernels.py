"""Triton kernels of attention. `torch_backend.py` defines what they compute, and `Visibility` their tables.

No kernel uses atomics, so results are the same from run to run. Each walks its list twice: over the whole blocks
without any mask, then over the partial ones. With `remainder` it skips the blocks that lie in a rectangle.

Heads are contiguous, and `*_ROW` is the distance from one token to the next. Scores are kept in base 2.
"""

import math

import triton
import triton.language as tl

from trl_fused.kernels.attention import types

BLOCK = tl.constexpr(types.BLOCK)
LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
FLOOR = tl.constexpr(-1e30)  # a finite peak for a query that has seen no key yet
_SIZES = ["tokens", "window", "remainder", "splits"]


@triton.jit
def _load(
    rows: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr, MASK: tl.constexpr
) -> tl.tensor:
    """[R, PADDED] from a pointer to each of R heads. With `MASK`, rows that aren't `inside` are zero."""
    columns = tl.arange(0, PADDED)[None, :]
    if MASK:
        return tl.load(rows[:, None] + columns, inside[:, None] & (columns < SIZE), 0.0)
    elif SIZE < PADDED:
        return tl.load(rows[:, None] + columns, columns < SIZE, 0.0)
    else:
        return tl.load(rows[:, None] + columns)


@triton.jit
def _store(rows: tl.tensor, tile: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + columns, tile, inside[:, None] & (columns < SIZE))


@triton.jit
def _span(bounds: tl.tensor, remainder: int, PARTIAL: tl.constexpr) -> tuple[int, int]:
    """Where a list's whole or partial blocks start and stop."""
    if PARTIAL:
        return tl.load(bounds + 1), tl.load(bounds + 3 - remainder)
    else:
        return tl.load(bounds) * remainder, tl.load(bounds + 1)


@triton.jit
def _first_token(order: tl.tensor, step: int, STEP: tl.constexpr) -> int:
    step = tl.cast(step, tl.int32)  # the interpreter counts with Python's integers
    return tl.load(order + step // (BLOCK // STEP)).to(tl.int32) * BLOCK + step % (BLOCK // STEP) * STEP


@triton.jit
def _visible(
    queries: tl.tensor,
    keys: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: int,
    window: int,
    WINDOWED: tl.constexpr,
) -> tl.tensor:
    """One of `queries` and `keys` is a row of indices, and the other a column."""
    visible = (keys <= queries) & (queries < tl.load(ends + keys, keys < tokens, 0))
    if WINDOWED:
        too_far = tl.load(positions + queries, queries < tokens, 0) - window
        visible &= tl.load(positions + keys, keys < tokens, 0) > too_far
    return visible


@triton.jit
def _squashed(products: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    """A score is this times `cap`, or without a cap times `scale`."""
    if CAPPED:
        return 1.0 - 2.0 / (tl.exp2(products * (2.0 * LOG2E * scale / cap)) + 1.0)
    else:
        return products


@triton.jit
def _own_queries(tokens: int, HEADS: tl.constexpr, OWN: tl.constexpr, TOGETHER: tl.constexpr) -> tuple[int, ...]:
    """A program's block and first head, and the token and head of each of its rows."""
    # Late queries see the most keys, so they start first.
    tile = tl.cdiv(tokens, OWN) - 1 - tl.program_id(0) // (HEADS // TOGETHER)
    head = tl.program_id(0) % (HEADS // TOGETHER) * TOGETHER
    rows = tl.arange(0, TOGETHER * OWN)
    return tile // (BLOCK // OWN), head, tile * OWN + rows % OWN, head + rows // OWN


@triton.jit(do_not_specialize=_SIZES[:3])
def forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    tokens: int,
    window: int,
    remainder: int,
    scale: float,
    cap: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV_PADDED: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    block, head, queries, heads = _own_queries(tokens, HEADS, OWN, TOGETHER)
    inside, wide = queries < tokens, queries.to(tl.int64)
    q = _load(query + wide * QUERY_ROW + heads * D, inside, D, D_PADDED, True)
    key += head // GROUP * D
    value += head // GROUP * DV
    order += block * tl.cdiv(tokens, BLOCK)
    factor = (cap if CAPPED else scale) * LOG2E

    peak = tl.full([TOGETHER * OWN], FLOOR, tl.float32)
    total = tl.zeros([TOGETHER * OWN], tl.float32)
    mixed = tl.zeros([TOGETHER * OWN, DV_PADDED], tl.float32)
    steps = tl.arange(0, STEP)
    for PARTIAL in tl.static_range(2):
        first, last = _span(bounds + block * 4, remainder, PARTIAL)
        for step in range(first * (BLOCK // STEP), last * (BLOCK // STEP)):
            start = _first_token(order, step, STEP)
            keys = start + steps
            k = _load(key + start.to(tl.int64) * KEY_ROW + steps * KEY_ROW, keys < tokens, D, D_PADDED, PARTIAL)
            v = _load(value + start.to(tl.int64) * VALUE_ROW + steps * VALUE_ROW, keys < tokens, DV, DV_PADDED, PARTIAL)
            scores = _squashed(tl.dot(q, tl.trans(k), input_precision=DOT), scale, cap, CAPPED)
            if PARTIAL:
                visible = _visible(queries[:, None], keys[None, :], ends, positions, tokens, window, WINDOWED)
                scores = tl.where(visible, scores, -float("inf"))
            raised = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - raised[:, None])
            shrink = tl.exp2(peak - raised)
            total = total * shrink + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision=DOT)
            peak = raised

    if sinks is not None:
        sink = tl.load(sinks + heads).to(tl.float32) * LOG2E
        top = tl.maximum(peak, sink)
        total = total * tl.exp2(peak - top) + tl.exp2(sink - top)
        mixed *= tl.exp2(peak - top)[:, None]
        peak = top
    total = tl.where(total == 0, 1.0, total)  # the rectangles may hold all of a query's keys
    _store(out + (wide * HEADS + heads) * DV, mixed * (1.0 / total)[:, None], inside, DV)
    tl.store(lse + heads.to(tl.int64) * tokens + queries, (peak + tl.log2(total)) * LN2, inside)


@triton.jit(do_not_specialize=_SIZES[:3])
def query_grad(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    grad: tl.tensor,
    delta: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    tokens: int,
    window: int,
    remainder: int,
    scale: float,
    cap: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV_PADDED: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """Also writes `delta`, which `key_grad` reads."""
    block, head, queries, heads = _own_queries(tokens, HEADS, OWN, TOGETHER)
    inside, wide = queries < tokens, queries.to(tl.int64)
    q = _load(query + wide * QUERY_ROW + heads * D, inside, D, D_PADDED, True)
    do = _load(grad + (wide * HEADS + heads) * DV, inside, DV, DV_PADDED, True)
    o = _load(out + (wide * HEADS + heads) * DV, inside, DV, DV_PADDED, True)
    mean = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(delta + heads.to(tl.int64) * tokens + queries, mean, inside)
    shift = tl.load(lse + heads.to(tl.int64) * tokens + queries, inside, 0.0) * LOG2E
    key += head // GROUP * D
    value += head // GROUP * DV
    order += block * tl.cdiv(tokens, BLOCK)
    factor = (cap if CAPPED else scale) * LOG2E

    dq = tl.zeros([TOGETHER * OWN, D_PADDED], tl.float32)
    steps = tl.arange(0, STEP)
    for PARTIAL in tl.static_range(2):
        first, last = _span(bounds + block * 4, remainder, PARTIAL)
        for step in range(first * (BLOCK // STEP), last * (BLOCK // STEP)):
            start = _first_token(order, step, STEP)
            keys = start + steps
            k = _load(key + start.to(tl.int64) * KEY_ROW + steps * KEY_ROW, keys < tokens, D, D_PADDED, PARTIAL)
            v = _load(value + start.to(tl.int64) * VALUE_ROW + steps * VALUE_ROW, keys < tokens, DV, DV_PADDED, PARTIAL)
            scores = _squashed(tl.dot(q, tl.trans(k), input_precision=DOT), scale, cap, CAPPED)
            weights = tl.exp2(scores * factor - shift[:, None])
            if PARTIAL:
                visible = _visible(queries[:, None], keys[None, :], ends, positions, tokens, window, WINDOWED)
                weights = tl.where(visible, weights, 0.0)
            ds = weights * (tl.dot(do, tl.trans(v), input_precision=DOT) - mean[:, None])
            if CAPPED:
                ds *= 1.0 - scores * scores
            dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=DOT)
    _store(result + (wide * HEADS + heads) * D, dq * scale, inside, D)


@triton.jit(do_not_specialize=_SIZES)
def key_grad(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    lse: tl.tensor,
    grad: tl.tensor,
    delta: tl.tensor,
    key_parts: tl.tensor,
    value_parts: tl.tensor,
    splits: int,
    ends: tl.tensor,
    positions: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    tokens: int,
    window: int,
    remainder: int,
    scale: float,
    cap: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV_PADDED: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A key head's query heads are dealt to `splits` programs. The parts are [T, key heads, splits, D or Dv]."""
    lanes = HEADS // GROUP * splits
    tile, lane = tl.program_id(0) // lanes, tl.program_id(0) % lanes
    keys = tile * OWN + tl.arange(0, OWN)
    inside, wide = keys < tokens, keys.to(tl.int64)
    k = _load(key + wide * KEY_ROW + lane // splits * D, inside, D, D_PADDED, True)
    v = _load(value + wide * VALUE_ROW + lane // splits * DV, inside, DV, DV_PADDED, True)
    blocks = tl.cdiv(tokens, BLOCK)
    entry = blocks + tile // (BLOCK // OWN)
    order += entry.to(tl.int64) * blocks
    factor = (cap if CAPPED else scale) * LOG2E

    dk = tl.zeros([OWN, D_PADDED], tl.float32)
    dv = tl.zeros([OWN, DV_PADDED], tl.float32)
    steps = tl.arange(0, STEP)
    share = GROUP // splits
    for PARTIAL in tl.static_range(2):
        first, last = _span(bounds + entry * 4, remainder, PARTIAL)
        # One loop over blocks and heads, so that its pipeline fills only once.
        for turn in range(first * (BLOCK // STEP) * share, last * (BLOCK // STEP) * share):
            step = tl.cast(turn, tl.int32) // share
            start, head = _first_token(order, step, STEP), (lane - step) * share + turn
            queries, far = start + steps, start.to(tl.int64)
            real = queries < tokens
            q = _load(query + (far * QUERY_ROW + head * D) + steps * QUERY_ROW, real, D, D_PADDED, PARTIAL)
            do = _load(grad + (far * HEADS + head) * DV + steps * (HEADS * DV), real, DV, DV_PADDED, PARTIAL)
            shift = tl.load(lse + head.to(tl.int64) * tokens + queries, real, 0.0) * LOG2E
            mean = tl.load(delta + head.to(tl.int64) * tokens + queries, real, 0.0)
            scores = _squashed(tl.dot(k, tl.trans(q), input_precision=DOT), scale, cap, CAPPED)
            weights = tl.exp2(scores * factor - shift[None, :])
            if PARTIAL:
                visible = _visible(queries[None, :], keys[:, None], ends, positions, tokens, window, WINDOWED)
                weights = tl.where(visible, weights, 0.0)
            ds = weights * (tl.dot(v, tl.trans(do), input_precision=DOT) - mean[None, :])
            if CAPPED:
                ds *= 1.0 - scores * scores
            dv = tl.dot(weights.to(do.dtype), do, dv, input_precision=DOT)
            dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=DOT)
    _store(key_parts + (wide * lanes + lane) * D, dk * scale, inside, D)
    _store(value_parts + (wide * lanes + lane) * DV, dv, inside, DV)


@triton.jit(do_not_specialize=["count", "splits"])
def sum_splits(
    key_parts: tl.tensor,
    value_parts: tl.tensor,
    key_sum: tl.tensor,
    value_sum: tl.tensor,
    count: int,
    splits: int,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """[count, splits, D or Dv] to [count, D or Dv]."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = rows < count
    dk = tl.zeros([ROWS, D_PADDED], tl.float32)
    dv = tl.zeros([ROWS, DV_PADDED], tl.float32)
    for split in range(splits):
        dk += _load(key_parts + (rows * splits + split) * D, inside, D, D_PADDED, True)
        dv += _load(value_parts + (rows * splits + split) * DV, inside, DV, DV_PADDED, True)
    _store(key_sum + rows * D, dk, inside, D)
    _store(value_sum + rows * DV, dv, inside, DV)


@triton.jit(do_not_specialize=["tokens"])
def merge(
    old: tl.tensor,
    old_lse: tl.tensor,
    new: tl.tensor,
    new_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    tokens: int,
    HEADS: tl.constexpr,
    DV: tl.constexpr,
    DV_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Attention over the keys of both `old` and `new` [tokens, heads, Dv]. `out` may be `old`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = rows // HEADS < tokens
    places = rows % HEADS * tokens + rows // HEADS
    left, right = tl.load(old_lse + places, inside, 0.0), tl.load(new_lse + places, inside, 0.0)
    peak = tl.maximum(left, right)
    left, right = tl.exp(left - peak), tl.exp(right - peak)
    total = left + right
    mixed = _load(old + rows * DV, inside, DV, DV_PADDED, True).to(tl.float32) * (left / total)[:, None]
    mixed += _load(new + rows * DV, inside, DV, DV_PADDED, True).to(tl.float32) * (right / total)[:, None]
    _store(out + rows * DV, mixed, inside, DV)
    tl.store(lse + places, peak + tl.log(total), inside)
