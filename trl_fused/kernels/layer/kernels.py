"""The kernels. Their forward passes round wherever the PyTorch operations that they stand for do."""

import triton
import triton.language as tl


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def rounded(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    return value.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _inverse_rms(states: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(states * states, 1) / WIDTH + eps)[:, None]


@triton.jit
def _gain(weight: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, ADDS_ONE: tl.constexpr) -> tl.tensor:
    gain = _load(weight + columns, columns < WIDTH)
    if ADDS_ONE:
        gain += 1.0
    return gain


@triton.jit(do_not_specialize=["n"])
def add(states: tl.tensor, addend: tl.tensor, out: tl.tensor, n: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < tl.cast(n, tl.int64) * WIDTH
    tl.store(out + place, _load(states + place, inside) + _load(addend + place, inside), inside)


@triton.jit(do_not_specialize=["n"])
def norm(
    states: tl.tensor,  # [n, WIDTH]
    addend: tl.tensor,  # or None
    total: tl.tensor,  # gets the sum of those two, which is what is normalized
    weight: tl.tensor,
    out: tl.tensor,
    n: int,
    eps: float,
    WIDTH: tl.constexpr,
    ADDS_ONE: tl.constexpr,
    ROUNDS_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    place, inside = rows.to(tl.int64) * WIDTH + columns, (rows < n) & (columns < WIDTH)
    x = _load(states + place, inside)
    if addend is not None:
        x = rounded(x + _load(addend + place, inside), total)
        tl.store(total + place, x, inside)
    unit = x * _inverse_rms(x, eps, WIDTH)
    if not ROUNDS_LAST:
        unit = rounded(unit, states)
    tl.store(out + place, unit * _gain(weight, columns, WIDTH, ADDS_ONE), inside)


@triton.jit(do_not_specialize=["n"])
def norm_backward(
    grad: tl.tensor,
    residual_grad: tl.tensor,  # what reaches the states past the norm, or None
    states: tl.tensor,
    weight: tl.tensor,
    states_grad: tl.tensor,
    addend_grad: tl.tensor,  # gets the same in another dtype, or None
    weight_grads: tl.tensor,  # [programs, WIDTH] float32; untouched unless TRAINED
    n: int,
    eps: float,
    TRAINED: tl.constexpr,
    WIDTH: tl.constexpr,
    ADDS_ONE: tl.constexpr,
    ROUNDS_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)[None, :]
    gain = _gain(weight, columns, WIDTH, ADDS_ONE)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, n, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        place, inside = rows.to(tl.int64) * WIDTH + columns, (rows < n) & (columns < WIDTH)
        x, upstream = _load(states + place, inside), _load(grad + place, inside)
        # With an epsilon of 0, the rows past the end would add NaN to the total.
        scale = tl.where(rows < n, _inverse_rms(x, eps, WIDTH), 0.0)
        unit, unit_grad = x * scale, upstream * gain
        along = tl.sum(unit * unit_grad, 1)[:, None] / WIDTH
        result = (unit_grad - unit * along) * scale
        if residual_grad is not None:
            result += _load(residual_grad + place, inside)
        tl.store(states_grad + place, result, inside)
        if addend_grad is not None:
            tl.store(addend_grad + place, result, inside)
        if TRAINED:
            if not ROUNDS_LAST:
                unit = rounded(unit, states)
            total += upstream * unit
    if TRAINED:
        tl.store(weight_grads + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0)[None, :], columns < WIDTH)


@triton.jit(do_not_specialize=["n", "head_stride", "token_stride", "out_head_stride", "out_token_stride"])
def rotate(
    states: tl.tensor,  # n vectors of SIZE, for HEADS heads of each token
    cos: tl.tensor,  # [tokens, ANGLES]: an angle for each of the 2 * HALF rotated elements, or one for each pair
    sin: tl.tensor,
    out: tl.tensor,
    n: int,
    head_stride: tl.int64,  # Strides may follow the token count, so their alignment comes from UNIT, which they count.
    token_stride: tl.int64,
    out_head_stride: tl.int64,
    out_token_stride: tl.int64,
    UNIT: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    REST: tl.constexpr,  # a power of two that covers SIZE - 2 * HALF
    ROUNDS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiplies two halves by [[cos1, -sin1], [sin2, cos2]], or by its transpose, and copies the vector's rest."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    token, head, inside = (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64), (rows < n) & (columns < HALF)
    source = states + (token * token_stride + head * head_stride) * UNIT
    target = out + (token * out_token_stride + head * out_head_stride) * UNIT
    first, second = _load(source + columns, inside), _load(source + HALF + columns, inside)
    angle1 = token * ANGLES + columns
    angle2 = angle1 + (ANGLES - HALF)
    upper, lower = -_load(sin + angle1, inside), _load(sin + angle2, inside)
    if TRANSPOSED:
        upper, lower = lower, upper
    cos1, cos2 = _load(cos + angle1, inside), _load(cos + angle2, inside)
    tl.store(target + columns, _sum(first * cos1, second * upper, out, ROUNDS), inside)
    tl.store(target + HALF + columns, _sum(second * cos2, first * lower, out, ROUNDS), inside)
    if SIZE > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST)[None, :]
        copied = (rows < n) & (rest < SIZE)
        tl.store(target + rest, _load(source + rest, copied), copied)


@triton.jit
def _sum(left: tl.tensor, right: tl.tensor, like: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    if ROUNDS:
        left, right = rounded(left, like), rounded(right, like)
    return left + right


@triton.jit
def opening_of(x: tl.tensor, GELU: tl.constexpr) -> tuple:
    """Both activations are x * sigmoid(z). Returns sigmoid(z) and x * dz/dx."""
    z, stretch = x, x
    if GELU:
        # (1 + tanh(u)) / 2 = sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
        linear, cubic = 1.5957691216057308 * x, 1.5957691216057308 * 0.044715 * x * x * x
        z, stretch = linear + cubic, linear + 3.0 * cubic
    return tl.sigmoid(z), stretch


@triton.jit(do_not_specialize=["n"])
def gating(
    gate: tl.tensor,  # [n, WIDTH]
    up: tl.tensor,
    out: tl.tensor,
    n: int,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < tl.cast(n, tl.int64) * WIDTH
    x = _load(gate + place, inside)
    opening, _ = opening_of(x, GELU)
    tl.store(out + place, rounded(x * opening, gate) * _load(up + place, inside), inside)


@triton.jit(do_not_specialize=["n"])
def gating_backward(
    grad: tl.tensor,  # [n, WIDTH]
    gate: tl.tensor,
    up: tl.tensor,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,  # may be `grad`
    product: tl.tensor,  # gets the forward pass's result, if PRODUCT
    n: int,
    PRODUCT: tl.constexpr,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < tl.cast(n, tl.int64) * WIDTH
    x, value, upstream = _load(gate + place, inside), _load(up + place, inside), _load(grad + place, inside)
    opening, stretch = opening_of(x, GELU)
    activated = rounded(x * opening, gate)
    tl.store(gate_grad + place, upstream * value * (opening * (1.0 + stretch * (1.0 - opening))), inside)
    tl.store(up_grad + place, upstream * activated, inside)
    if PRODUCT:
        tl.store(product + place, activated * value, inside)


@triton.jit(do_not_specialize=["n"])
def add_rows(
    rows: tl.tensor,  # [n, WIDTH]
    total: tl.tensor,  # [WIDTH], added to
    n: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, n, ROWS):
        index = first + tl.arange(0, ROWS)[:, None]
        sums += _load(rows + index.to(tl.int64) * WIDTH + columns[None, :], (index < n) & (columns[None, :] < WIDTH))
    tl.store(total + columns, _load(total + columns, columns < WIDTH) + tl.sum(sums, 0), columns < WIDTH)
