"""Triton kernels of the chunked delta rule. `torch_backend.py` has the equations, and the same four steps.

Buffers between the kernels are [chunks, heads, rows, columns], padded with zeros, so they need no masks. Columns of the
state don't interact, so a scan's program takes `WIDTH` of them through the whole tree. No kernel uses atomics.
"""

import triton
import triton.language as tl

from trl_fused.kernels.delta_rule import layout, types

CHUNK = tl.constexpr(layout.CHUNK)
LEVELS = tl.constexpr(layout.CHUNK.bit_length() - 1)
NORM_EPSILON = tl.constexpr(types.NORM_EPSILON)


@triton.jit
def _tile(index: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The offsets of some columns of a buffer's matrix."""
    return index.to(tl.int64) * (ROWS * COLUMNS) + (tl.arange(0, ROWS)[:, None] * COLUMNS + columns[None, :])


@triton.jit
def _in_row(
    start: tl.tensor, stop: tl.tensor, head: tl.tensor, columns: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a chunk's tokens in a tensor [T, HEADS, SIZE], and their mask."""
    rows = tl.arange(0, CHUNK)[:, None]
    offsets = (start.to(tl.int64) * HEADS + head) * SIZE + (rows * (HEADS * SIZE) + columns[None, :])
    return offsets, (start + rows < stop) & (columns[None, :] < SIZE)


@triton.jit
def _transposed(square: tl.tensor, scratch: tl.tensor, index: tl.tensor) -> tl.tensor:
    """By way of memory. For Hopper, Triton 3.4 to 3.7 compile `tl.trans` of a product wrongly at some sizes."""
    offsets = _tile(index, tl.arange(0, CHUNK), CHUNK, CHUNK)
    tl.store(scratch + offsets, square)
    tl.debug_barrier()
    return tl.trans(tl.load(scratch + offsets, volatile=True))


@triton.jit
def _gates(totals: tl.tensor, betas: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """G, L and β."""
    first, rows = index.to(tl.int64) * CHUNK, tl.arange(0, CHUNK)
    return tl.load(totals + first + rows), tl.load(totals + first + (CHUNK - 1)), tl.load(betas + first + rows)


@triton.jit
def _between(total: tl.tensor) -> tl.tensor:
    rows = tl.arange(0, CHUNK)
    return tl.exp(tl.where(rows[:, None] >= rows[None, :], total[:, None] - total[None, :], -float("inf")))


@triton.jit
def _inverse_norm(raw: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(raw * raw, 1) + NORM_EPSILON)[:, None]


@triton.jit
def _through_norm(raw: tl.tensor, grad: tl.tensor) -> tl.tensor:
    factor = _inverse_norm(raw)
    unit = raw * factor
    return factor * (grad - unit * tl.sum(unit * grad, 1)[:, None])


@triton.jit
def prepare(
    query: tl.tensor,
    key: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    chunks: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    totals: tl.tensor,
    betas: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    D_PADDED: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    head = index % HEADS
    start, stop = tl.load(chunks + index // HEADS * 2), tl.load(chunks + index // HEADS * 2 + 1)
    if start == stop:
        return
    rows, depth = tl.arange(0, CHUNK), tl.arange(0, D_PADDED)
    offsets, inside = _in_row(start, stop, head // GROUP, depth, HEADS // GROUP, D)
    q = tl.load(query + offsets, inside, 0.0).to(tl.float32)
    k = tl.load(key + offsets, inside, 0.0).to(tl.float32)
    if NORMALIZE:
        q, k = q * _inverse_norm(q), k * _inverse_norm(k)
    q, k = (q * scale).to(queries.dtype.element_ty), k.to(keys.dtype.element_ty)
    tl.store(queries + _tile(index, depth, CHUNK, D_PADDED), q)
    tl.store(keys + _tile(index, depth, CHUNK, D_PADDED), k)

    gates = (start + rows).to(tl.int64) * HEADS + head
    total = tl.cumsum(tl.load(log_decay + gates, start + rows < stop, 0.0), 0)
    b = tl.load(beta + gates, start + rows < stop, 0.0)
    tl.store(totals + index.to(tl.int64) * CHUNK + rows, total)
    tl.store(betas + index.to(tl.int64) * CHUNK + rows, b)

    between = _between(total)
    tl.store(scores + _tile(index, rows, CHUNK, CHUNK), tl.dot(q, tl.trans(k)) * between)
    system = tl.where(rows[:, None] > rows[None, :], tl.dot(k, tl.trans(k)) * between * b[:, None], 0.0)
    # Inverts diagonal blocks of twice the size at each level. A power series would be shorter, but its terms grow large
    # and cancel when keys are alike.
    apart = rows[:, None] ^ rows[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -system, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where(apart >> level == 1, system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="tf32"), inverse, input_precision="tf32")
    tl.store(inverses + _tile(index, rows, CHUNK, CHUNK), inverse)


@triton.jit
def scan(
    queries: tl.tensor,
    keys: tl.tensor,
    totals: tl.tensor,
    betas: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    runs: tl.tensor,
    used_runs: tl.tensor,
    run_states: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    HEADS: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV: tl.constexpr,
    DV_PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes either `out`, or `states` and `updates`. `run_states` passes the state after a run to its children."""
    head, columns = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    rows, depth = tl.arange(0, CHUNK), tl.arange(0, D_PADDED)
    for run in range(tl.load(used_runs)):
        start, stop = tl.load(runs + run * 4), tl.load(runs + run * 4 + 1)
        first, parent = tl.load(runs + run * 4 + 2), tl.load(runs + run * 4 + 3)
        continues = tl.full([1, WIDTH], parent, tl.int32) >= 0
        state = tl.load(run_states + _tile(parent * HEADS + head, columns, D_PADDED, DV_PADDED), continues, 0.0)
        for step in range(tl.cdiv(stop - start, CHUNK)):
            index = (first + step) * HEADS + head
            total, last, b = _gates(totals, betas, index)
            k = tl.load(keys + _tile(index, depth, CHUNK, D_PADDED))
            offsets, inside = _in_row(start + step * CHUNK, stop, head, columns, HEADS, DV)
            v = tl.load(value + offsets, inside, 0.0)
            rounded = state.to(k.dtype)
            residual = b[:, None] * (v - tl.exp(total)[:, None] * tl.dot(k, rounded))
            update = tl.dot(tl.load(inverses + _tile(index, rows, CHUNK, CHUNK)), residual.to(k.dtype))
            if out is not None:
                q = tl.load(queries + _tile(index, depth, CHUNK, D_PADDED))
                p = tl.load(scores + _tile(index, rows, CHUNK, CHUNK))
                o = tl.dot(p, update.to(k.dtype), tl.exp(total)[:, None] * tl.dot(q, rounded))
                tl.store(out + offsets, o, inside)
            else:
                tl.store(states + _tile(index, columns, D_PADDED, DV_PADDED), rounded)
                tl.store(updates + _tile(index, columns, CHUNK, DV_PADDED), update)
            state = tl.dot(tl.trans(k), (tl.exp(last - total)[:, None] * update).to(k.dtype), state * tl.exp(last))
        tl.store(run_states + _tile(head + run * HEADS, columns, D_PADDED, DV_PADDED), state)
        tl.debug_barrier()  # other threads of this program may load it


@triton.jit
def scan_back(
    queries: tl.tensor,
    keys: tl.tensor,
    totals: tl.tensor,
    betas: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    runs: tl.tensor,
    used_runs: tl.tensor,
    run_grads: tl.tensor,
    grad: tl.tensor,
    after_grads: tl.tensor,
    residual_grads: tl.tensor,
    HEADS: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV: tl.constexpr,
    DV_PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`run_grads` starts at zero, and sums what a run's children pass back to it."""
    head, columns = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    rows, depth = tl.arange(0, CHUNK), tl.arange(0, D_PADDED)
    count = tl.load(used_runs)
    for runs_done in range(count):
        run = count - 1 - runs_done
        start, stop = tl.load(runs + run * 4), tl.load(runs + run * 4 + 1)
        first, parent = tl.load(runs + run * 4 + 2), tl.load(runs + run * 4 + 3)
        ds = tl.load(run_grads + _tile(run * HEADS + head, columns, D_PADDED, DV_PADDED))
        steps = tl.cdiv(stop - start, CHUNK)
        for steps_done in range(steps):
            step = steps - 1 - steps_done
            index = (first + step) * HEADS + head
            total, last, b = _gates(totals, betas, index)
            q = tl.load(queries + _tile(index, depth, CHUNK, D_PADDED))
            k = tl.load(keys + _tile(index, depth, CHUNK, D_PADDED))
            p = tl.load(scores + _tile(index, rows, CHUNK, CHUNK))
            inverse = tl.load(inverses + _tile(index, rows, CHUNK, CHUNK))
            offsets, inside = _in_row(start + step * CHUNK, stop, head, columns, HEADS, DV)
            do = tl.load(grad + offsets, inside, 0.0)
            rounded = ds.to(k.dtype)
            tl.store(after_grads + _tile(index, columns, D_PADDED, DV_PADDED), rounded)
            du = tl.dot(tl.trans(p), do, tl.exp(last - total)[:, None] * tl.dot(k, rounded))
            dr = tl.dot(tl.trans(inverse), du.to(k.dtype))
            tl.store(residual_grads + _tile(index, columns, CHUNK, DV_PADDED), dr)
            ds = tl.dot(tl.trans(q), (tl.exp(total)[:, None] * do).to(k.dtype), ds * tl.exp(last))
            ds = tl.dot(tl.trans(k), ((-b * tl.exp(total))[:, None] * dr).to(k.dtype), ds)
        passed = run_grads + _tile(parent * HEADS + head, columns, D_PADDED, DV_PADDED)
        continues = tl.full([1, WIDTH], parent, tl.int32) >= 0
        ds += tl.load(passed, continues, 0.0)
        tl.debug_barrier()  # the threads that load an entry need not be those that store it
        tl.store(passed, ds, continues)
        tl.debug_barrier()


@triton.jit
def chunk_grads(
    queries: tl.tensor,
    keys: tl.tensor,
    totals: tl.tensor,
    betas: tl.tensor,
    scratch: tl.tensor,  # like `scores`
    more_scratch: tl.tensor,
    chunks: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    after_grads: tl.tensor,
    residual_grads: tl.tensor,
    grad: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    decay_grad: tl.tensor,
    beta_grad: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    D_PADDED: tl.constexpr,
    NORMALIZE: tl.constexpr,
    DV: tl.constexpr,
    DV_PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`query_grad` and `key_grad` have a head for each value head."""
    index = tl.program_id(0)
    head = index % HEADS
    start, stop = tl.load(chunks + index // HEADS * 2), tl.load(chunks + index // HEADS * 2 + 1)
    if start == stop:
        return
    rows, depth = tl.arange(0, CHUNK), tl.arange(0, D_PADDED)
    total, last, b = _gates(totals, betas, index)

    by_output = tl.zeros([CHUNK, D_PADDED], tl.float32)
    by_residual = tl.zeros([CHUNK, D_PADDED], tl.float32)
    by_state = tl.zeros([CHUNK, D_PADDED], tl.float32)
    query_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    key_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    db = tl.zeros([CHUNK], tl.float32)
    whole = tl.zeros([D_PADDED], tl.float32)
    for left in range(0, DV_PADDED, WIDTH):
        columns = left + tl.arange(0, WIDTH)
        offsets, inside = _in_row(start, stop, head, columns, HEADS, DV)
        do = tl.load(grad + offsets, inside, 0.0)
        state = tl.load(states + _tile(index, columns, D_PADDED, DV_PADDED))
        ds = tl.load(after_grads + _tile(index, columns, D_PADDED, DV_PADDED))
        update = tl.load(updates + _tile(index, columns, CHUNK, DV_PADDED))
        dr = tl.load(residual_grads + _tile(index, columns, CHUNK, DV_PADDED))
        by_output = tl.dot(do, tl.trans(state), by_output)
        by_residual = tl.dot(dr, tl.trans(state), by_residual)
        by_state = tl.dot(update, tl.trans(ds), by_state)
        query_key = tl.dot(do, tl.trans(update), query_key)
        key_key = tl.dot(dr, tl.trans(update), key_key)
        tl.store(value_grad + offsets, b[:, None] * dr, inside)
        db += tl.sum(dr.to(tl.float32) * tl.load(value + offsets, inside, 0.0), 1)
        whole += tl.sum(state.to(tl.float32) * ds, 1)

    q = tl.load(queries + _tile(index, depth, CHUNK, D_PADDED))
    k = tl.load(keys + _tile(index, depth, CHUNK, D_PADDED))
    by_output *= tl.exp(total)[:, None]
    by_residual *= -tl.exp(total)[:, None]
    by_state *= tl.exp(last - total)[:, None]
    read, to_end = tl.sum(by_residual * k, 1), tl.sum(by_state * k, 1)
    from_start = tl.sum(by_output * q, 1) + b * read
    dk = b[:, None] * by_residual + by_state

    below, between = rows[:, None] > rows[None, :], _between(total)
    query_key *= between
    key_key = tl.where(below, -key_key * between, 0.0)
    through_system = key_key * tl.dot(k, tl.trans(k))
    pairs = tl.where(below, query_key * tl.dot(q, tl.trans(k)), 0.0) + b[:, None] * through_system
    from_start += tl.sum(pairs, 1) - tl.sum(pairs, 0)
    # A token's decay scales what reaches it and later tokens from the start, and what earlier ones leave at the end.
    dg = tl.sum(tl.where(below, to_end[None, :], from_start[None, :]), 1) + tl.exp(last) * tl.sum(whole, 0)
    gates = (start + rows).to(tl.int64) * HEADS + head
    tl.store(decay_grad + gates, dg, start + rows < stop)
    tl.store(beta_grad + gates, db + read + tl.sum(through_system, 1), start + rows < stop)

    score_grad, system_grad = query_key.to(k.dtype), (b[:, None] * key_key).to(k.dtype)
    dq = tl.dot(score_grad, k, by_output) * scale
    dk = tl.dot(_transposed(score_grad, scratch, index), q, dk)
    dk = tl.dot(system_grad, k, dk)
    dk = tl.dot(_transposed(system_grad, more_scratch, index), k, dk)
    if NORMALIZE:
        shared, real = _in_row(start, stop, head // GROUP, depth, HEADS // GROUP, D)
        dq = _through_norm(tl.load(query + shared, real, 0.0).to(tl.float32), dq)
        dk = _through_norm(tl.load(key + shared, real, 0.0).to(tl.float32), dk)
    own, written = _in_row(start, stop, head, depth, HEADS, D)
    tl.store(query_grad + own, dq, written)
    tl.store(key_grad + own, dk, written)
