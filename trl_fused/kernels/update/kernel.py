"""Importing this needs Triton."""

import triton
import triton.language as tl


@triton.jit
def _widened(bits: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    if BF16:
        return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def rounded_bits(values: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """The bits of the nearest value, or at a tie of the even one."""
    if BF16:
        bits = values.to(tl.int32, bitcast=True)
        # A NaN with all bits set would carry over into zero.
        return tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    else:
        return values.to(tl.float16).to(tl.int16, bitcast=True)


@triton.jit
def address(row: tl.tensor, index: tl.constexpr, kind: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(row + index).to(tl.pointer_type(kind)), 16)


@triton.jit
def _update(
    row: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    factor: tl.tensor,
    decay: float,
    mean_share: float,
    beta2: float,
    square_share: float,
    size: float,
    correction: float,
    eps: float,
    BF16: tl.constexpr,
) -> None:
    weights, lows = address(row, 0, tl.int16) + places, address(row, 2, tl.int16) + places
    means, squares = address(row, 3, tl.int16) + places, address(row, 4, tl.float32) + places
    grad = _widened(tl.load(address(row, 1, tl.int16) + places, mask), BF16)
    grad = _widened(rounded_bits(grad * tl.load(factor), BF16), BF16)
    weight, low = _widened(tl.load(weights, mask), BF16), tl.load(lows, mask).to(tl.int32)
    mean, square = _widened(tl.load(means, mask), True), tl.load(squares, mask)
    low = tl.where(weight == 0, tl.maximum(low, 0), low)
    whole = (weight.to(tl.int32, bitcast=True) + low).to(tl.float32, bitcast=True)
    mean += mean_share * (grad - mean)
    square = beta2 * square + square_share * grad * grad
    whole = whole * decay - size * mean / (tl.sqrt(square) * correction + eps)
    bits = rounded_bits(whole, BF16)
    low = whole.to(tl.int32, bitcast=True) - _widened(bits, BF16).to(tl.int32, bitcast=True)
    tl.store(weights, bits, mask)
    tl.store(lows, tl.minimum(tl.maximum(low, -32768), 32767).to(tl.int16), mask)
    tl.store(means, rounded_bits(mean, True), mask)
    tl.store(squares, square, mask)


@triton.jit
def adamw_blocks(
    table: tl.tensor,
    blocks: tl.tensor,
    factor: tl.tensor,
    decay: float,
    mean_share: float,
    beta2: float,
    square_share: float,
    size: float,
    correction: float,
    eps: float,
    BF16: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`table` is [weights, (the addresses of its five slots, its size)]."""
    block = blocks + 2 * tl.program_id(0).to(tl.int64)
    row, start = table + 6 * tl.load(block), tl.load(block + 1).to(tl.int64) * BLOCK
    places, count = start + tl.arange(0, BLOCK), tl.load(row + 5)
    # A mask of unknown length would keep the loads from being vectors.
    if start + BLOCK <= count:
        every = tl.full((BLOCK,), 1, tl.int1)
        _update(row, places, every, factor, decay, mean_share, beta2, square_share, size, correction, eps, BF16)
    else:
        _update(
            row, places, places < count, factor, decay, mean_share, beta2, square_share, size, correction, eps, BF16
        )
