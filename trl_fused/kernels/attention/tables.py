"""Lists the blocks of the score matrix that hold a visible pair."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_fused.kernels.attention.rectangles import cut_rectangles
from trl_fused.kernels.attention.types import BLOCK, Rectangle, Segment, Visibility

_WHOLE, _PARTIAL, _HIDDEN = 1, 2, 4  # within a rectangle, whole blocks are 0 and partial ones 3
_SORTED_AT_ONCE = 1 << 22  # entries; sorting takes several int64 for each
_MOST_TOKENS = BLOCK * torch.iinfo(torch.int16).max


def visibility(ends: Tensor, positions: Tensor, window: int | None, segments: Sequence[Segment] = ()) -> Visibility:
    """Query q sees key k if `k <= q < ends[k]` and, with a window, `positions[q] - positions[k] < window`.

    Never waits for the device, and shapes depend on T alone, so a CUDA graph can capture it.

    Args:
        ends: [T] one past the last token of each token's subtree. A filler token's is its own index plus one.
        positions: [T] each token's position in its sequence.
        window: how many tokens a query sees, itself included.
        segments: the same tree on the host, which lets long segments run on a faster back end. Give none to a pass that
            is captured: its replays would keep this row's segments.
    """
    if ends.ndim != 1 or ends.shape != positions.shape or not 0 < len(ends) <= _MOST_TOKENS:
        shapes = f"{tuple(ends.shape)} and {tuple(positions.shape)}"
        raise ValueError(f"ends and positions must both be [T], with T from 1 to {_MOST_TOKENS}, but are {shapes}.")
    if window is not None and window < 1:
        raise ValueError(f"window is {window}, but a query must see itself. For no window, pass None.")
    return visibility_with(ends, positions, window, cut_rectangles(segments) if window is None else [])


def visibility_with(ends: Tensor, positions: Tensor, window: int | None, rectangles: list[Rectangle]) -> Visibility:
    ends, positions = ends.int().contiguous(), positions.int().contiguous()
    kinds = _block_kinds(ends, positions, window)
    if rectangles:
        kinds = _set_apart(kinds, rectangles)

    parts = torch.arange(_HIDDEN, dtype=torch.uint8, device=ends.device)[:, None]
    order, bounds = [], []
    for lists in torch.cat([kinds, kinds.t()]).split(max(1, _SORTED_AT_ONCE // len(kinds))):
        order.append(lists.argsort(dim=1, stable=True).short())
        bounds.append((lists[:, None] <= parts).sum(2, dtype=torch.int32))
    on_host = torch.tensor(rectangles, device="cpu").flatten() if rectangles else None
    return Visibility(ends, positions, torch.cat(order).flatten(), torch.cat(bounds).flatten(), on_host, window)


def _block_kinds(ends: Tensor, positions: Tensor, window: int | None) -> Tensor:
    """[query blocks, key blocks] uint8. A block that reaches past the row is never whole."""

    def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
        return F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK).aminmax(dim=1)

    first_end, last_end = extremes(ends)
    starts = torch.arange(0, len(ends), BLOCK, dtype=torch.int32, device=ends.device)
    needed = (starts <= starts[:, None]) & (last_end > starts[:, None])
    whole = (starts < starts[:, None]) & (first_end >= starts[:, None] + BLOCK)
    if window is not None:
        lowest, highest = extremes(positions)
        needed = needed & (lowest[:, None] - window < highest)
        whole = whole & (highest[:, None] - window < lowest)
    return torch.where(needed, _PARTIAL - whole.byte(), _HIDDEN)


def _set_apart(kinds: Tensor, rectangles: list[Rectangle]) -> Tensor:
    inside = torch.zeros_like(kinds, dtype=torch.bool)
    for rectangle in rectangles:
        top, bottom, left, right = (edge // BLOCK for edge in rectangle)
        inside[top:bottom, left:right] = True
    return kinds - (inside & (kinds == _WHOLE)).byte() + (inside & (kinds == _PARTIAL)).byte()
