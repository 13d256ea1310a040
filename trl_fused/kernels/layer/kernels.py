"""The kernels. Their forward passes round wherever the PyTorch operations that they stand for do."""

import triton
import triton.language as tl


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _rounded(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    return value.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _inverse_rms(states: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(states * states, 1) / WIDTH + eps)[:, None]


@triton.jit(do_not_specialize=["n"])
def norm(
    states: tl.tensor,  # [n, WIDTH]
    weight: tl.tensor,
    out: tl.tensor,
    n: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    place, inside = rows.to(tl.int64) * WIDTH + columns, (rows < n) & (columns < WIDTH)
    x = _load(states + place, inside)
    unit = _rounded(x * _inverse_rms(x, eps, WIDTH), states)
    tl.store(out + place, unit * _load(weight + columns, columns < WIDTH), inside)


@triton.jit(do_not_specialize=["n"])
def norm_backward(
    grad: tl.tensor,
    states: tl.tensor,
    weight: tl.tensor,
    states_grad: tl.tensor,
    weight_grads: tl.tensor,  # [programs, WIDTH] float32
    n: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)[None, :]
    gain = _load(weight + columns, columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, n, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        place, inside = rows.to(tl.int64) * WIDTH + columns, (rows < n) & (columns < WIDTH)
        x, upstream = _load(states + place, inside), _load(grad + place, inside)
        # With an epsilon of 0, the rows past the end would add NaN to the total.
        scale = tl.where(rows < n, _inverse_rms(x, eps, WIDTH), 0.0)
        unit, unit_grad = x * scale, upstream * gain
        along = tl.sum(unit * unit_grad, 1)[:, None] / WIDTH
        tl.store(states_grad + place, (unit_grad - unit * along) * scale, inside)
        total += upstream * _rounded(unit, states)
    tl.store(weight_grads + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0)[None, :], columns < WIDTH)


@triton.jit(do_not_specialize=["n"])
def rotate(
    states: tl.tensor,  # n vectors of 2 * HALF, for HEADS heads of each token
    cos: tl.tensor,  # [tokens, 2 * HALF]
    sin: tl.tensor,
    out: tl.tensor,
    n: int,
    head_stride: int,
    token_stride: int,
    out_head_stride: int,
    out_token_stride: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiplies each vector's halves by [[cos1, -sin1], [sin2, cos2]], or by its transpose for the gradient."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    token, head, inside = (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64), (rows < n) & (columns < HALF)
    source, angle = states + token * token_stride + head * head_stride + columns, token * 2 * HALF + columns
    first, second = _load(source, inside), _load(source + HALF, inside)
    upper, lower = -_load(sin + angle, inside), _load(sin + angle + HALF, inside)
    if TRANSPOSED:
        upper, lower = lower, upper
    cos1, cos2 = _load(cos + angle, inside), _load(cos + angle + HALF, inside)
    target = out + token * out_token_stride + head * out_head_stride + columns
    tl.store(target, _rounded(first * cos1, out) + _rounded(second * upper, out), inside)
    tl.store(target + HALF, _rounded(second * cos2, out) + _rounded(first * lower, out), inside)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, out: tl.tensor, n: tl.int64, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = _load(gate + place, place < n)
    tl.store(out + place, _rounded(x * tl.sigmoid(x), gate) * _load(up + place, place < n), place < n)


@triton.jit
def swiglu_backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    n: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, upstream = _load(gate + place, place < n), _load(grad + place, place < n)
    opening = tl.sigmoid(x)
    slope = opening * (1.0 + x * (1.0 - opening))
    tl.store(gate_grad + place, upstream * _load(up + place, place < n) * slope, place < n)
    tl.store(up_grad + place, upstream * _rounded(x * opening, gate), place < n)
