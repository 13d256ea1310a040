"""Gating that also takes the MLP's LoRA products on the wide side, each of which would be a pass over a wide tensor.

`gate` and `up` are the base layers' outputs. Their adapters' terms are added as they are read, and never stored.
"""

import triton
import triton.language as tl

from trl_fused.kernels.layer.kernels import opening_of, rounded


@triton.jit
def _narrow(pointers: tl.tensor, rows: tl.tensor, n: int, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """Those rows of [n, RANK], filled up with zeros."""
    ranks = tl.arange(0, RANKS)[None, :]
    return tl.load(pointers + rows[:, None] * RANK + ranks, (rows[:, None] < n) & (ranks < RANK), 0.0)


@triton.jit
def _adapted(base: tl.tensor, place: tl.tensor, inside: tl.tensor, reduced: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return rounded(tl.load(base + place, inside, 0.0).to(tl.float32) + tl.dot(reduced, factor), base)


@triton.jit(do_not_specialize=["n"])
def adapted_gating(
    gate: tl.tensor,  # [n, WIDTH]
    up: tl.tensor,
    gate_reduced: tl.tensor,  # [n, RANK]
    up_reduced: tl.tensor,
    gate_b: tl.tensor,  # [WIDTH, RANK]
    up_b: tl.tensor,
    out: tl.tensor,
    n: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,  # a power of two that covers RANK
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(WIDTH, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    place = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    inside = (rows[:, None] < n) & (columns[None, :] < WIDTH)
    gate_factor, up_factor = _narrow(gate_b, columns, WIDTH, RANK, RANKS), _narrow(up_b, columns, WIDTH, RANK, RANKS)
    x = _adapted(gate, place, inside, _narrow(gate_reduced, rows, n, RANK, RANKS), gate_factor.T)
    value = _adapted(up, place, inside, _narrow(up_reduced, rows, n, RANK, RANKS), up_factor.T)
    opening, _ = opening_of(x, GELU)
    tl.store(out + place, rounded(x * opening, gate) * value, inside)


@triton.jit(do_not_specialize=["n"])
def adapted_gating_backward(
    gate: tl.tensor,
    up: tl.tensor,
    gate_reduced: tl.tensor,
    up_reduced: tl.tensor,
    gate_b: tl.tensor,
    up_b: tl.tensor,
    grad: tl.tensor,  # [n, WIDTH], through down's base layer. It becomes the gradient of up.
    reduced_grad: tl.tensor,  # [n, RANK], of down's adapter
    down_a: tl.tensor,  # [RANK, WIDTH]
    gate_grad: tl.tensor,
    sums: tl.tensor,  # [splits of the rows, the gradients of (gate_b, up_b, down_a transposed), WIDTH, RANK] float32
    n: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    across = tl.cdiv(WIDTH, COLUMNS)
    split, splits = tl.program_id(0) // across, tl.num_programs(0) // across
    columns, ranks = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)
    gate_factor, up_factor = _narrow(gate_b, columns, WIDTH, RANK, RANKS), _narrow(up_b, columns, WIDTH, RANK, RANKS)
    of_a = (ranks[:, None] < RANK) & (columns[None, :] < WIDTH)
    down_factor = tl.load(down_a + ranks[:, None] * WIDTH + columns[None, :], of_a, 0.0)
    gate_sum = tl.zeros((COLUMNS, RANKS), tl.float32)
    up_sum, down_sum = gate_sum, gate_sum
    half = gate.dtype.element_ty
    for first in tl.range(split * ROWS, n, splits * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)
        place = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        inside = (rows[:, None] < n) & (columns[None, :] < WIDTH)
        of_gate, of_up = _narrow(gate_reduced, rows, n, RANK, RANKS), _narrow(up_reduced, rows, n, RANK, RANKS)
        of_down = _narrow(reduced_grad, rows, n, RANK, RANKS)
        x = _adapted(gate, place, inside, of_gate, gate_factor.T)
        value = _adapted(up, place, inside, of_up, up_factor.T)
        upstream = _adapted(grad, place, inside, of_down, down_factor)
        opening, stretch = opening_of(x, GELU)
        activated = rounded(x * opening, gate)
        x_grad = (upstream * value * (opening * (1.0 + stretch * (1.0 - opening)))).to(half)
        value_grad = (upstream * activated).to(half)
        tl.store(gate_grad + place, x_grad, inside)
        tl.store(grad + place, value_grad, inside)
        gate_sum = tl.dot(x_grad.T, of_gate, gate_sum)
        up_sum = tl.dot(value_grad.T, of_up, up_sum)
        down_sum = tl.dot((activated * value).to(half).T, of_down, down_sum)
    own = sums + split * (3 * WIDTH * RANK) + columns[:, None] * RANK + ranks[None, :]
    stored = (columns[:, None] < WIDTH) & (ranks[None, :] < RANK)
    tl.store(own, gate_sum, stored)
    tl.store(own + WIDTH * RANK, up_sum, stored)
    tl.store(own + 2 * WIDTH * RANK, down_sum, stored)
