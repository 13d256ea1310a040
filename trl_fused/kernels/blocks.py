"""Lets one launch work on many tensors, which its programs find by their addresses."""

import torch
from torch import Tensor

Span = tuple[int, ...]  # the addresses of tensors that go together, and then the elements of each


def is_aligned(tensor: Tensor) -> bool:
    """Whether it is one run of whole vectors of 16 bytes."""
    return tensor.is_contiguous() and (tensor.data_ptr() | tensor.nbytes) % 16 == 0


class BlockTable:
    """Cuts spans into blocks of up to `size` elements, and keeps the result from call to call."""

    def __init__(self, size: int, *itemsizes: int) -> None:
        self._size, self._itemsizes = size, itemsizes
        self._spans: list[Span] = []
        self._table = torch.empty(0, len(itemsizes) + 1, dtype=torch.int64)

    def __call__(self, spans: list[Span], device: torch.device) -> Tensor:
        """[blocks, each one's span]"""
        if spans != self._spans:
            blocks = []
            for *addresses, count in spans:
                starts = torch.arange(0, count, self._size)
                columns = [each + step * starts for each, step in zip(addresses, self._itemsizes, strict=True)]
                blocks.append(torch.stack([*columns, (count - starts).clamp(max=self._size)], 1))
            self._spans, self._table = spans, torch.cat(blocks).to(device)
        return self._table
