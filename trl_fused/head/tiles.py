"""Tile sizes of the projection kernel for each GPU architecture."""

from typing import Literal, NamedTuple

Job = Literal["totals", "exponentials", "repair"]


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    group: int = 16
    persist: int = 0


def choose_tiles(capability: tuple[int, int], itemsize: int, hidden_size: int, aligned: bool, job: Job) -> Tiles:
    """Tiles for operands of `itemsize` bytes.

    `aligned` says that rows start on 16 bytes, as Hopper's copy engine needs. All launches that write totals share
    one choice, since another would sum in another order, and equal models would no longer tie.
    """
    if itemsize == 4:
        return Tiles(64, 64, 32, warps=4, stages=2)
    if capability == (9, 0) and aligned:
        if hidden_size >= 2048 and job != "repair":
            return Tiles(128, 256, 64, warps=8, stages=4, tma=True)
        # With a short inner loop the epilogue matters: two blocks fit an SM, and one multiplies while the other sums.
        return Tiles(128, 128, 64, warps=4, stages=3, tma=True)
    if capability == (8, 0):
        return Tiles(128, 128, 64, warps=8, stages=3)
    # Fits the 99 KiB of sm_86 and sm_89, the least of any chip since Ampere.
    return Tiles(128, 128, 32, warps=8, stages=4)
