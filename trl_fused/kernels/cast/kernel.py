"""Importing this needs Triton."""

import triton
import triton.language as tl

from trl_fused.kernels.update.kernel import address, rounded_bits


@triton.jit
def cast_blocks(table: tl.tensor, stale: tl.tensor, BF16: tl.constexpr, LANES: tl.constexpr) -> None:
    """`table` is [blocks, (the source's address, the copy's, the elements)]."""
    if tl.load(stale):
        row = table + 3 * tl.program_id(0)
        source, copy = address(row, 0, tl.float32), address(row, 1, tl.int16)
        count = tl.multiple_of(tl.load(row + 2).to(tl.int32), 8)
        for start in range(0, count, LANES):
            places = start + tl.arange(0, LANES)
            tl.store(copy + places, rounded_bits(tl.load(source + places, places < count), BF16), places < count)
