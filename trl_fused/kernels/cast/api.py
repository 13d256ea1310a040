"""Casts many tensors at once, and lets the device decide whether there is any need."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_fused.compat.devices import runs_triton
from trl_fused.kernels.blocks import BlockTable, is_aligned

_LANES, _BLOCK = 2048, 2**15  # a program casts so many elements at once, and in all

Pair = tuple[Tensor, Tensor]  # a float32 tensor, and its copy in half precision


class Caster:
    """Keeps the table of addresses from call to call."""

    def __init__(self) -> None:
        self._blocks = BlockTable(_BLOCK, 4, 2)

    def __call__(self, pairs: Sequence[Pair], stale: Tensor | None = None) -> None:
        """The copies have one dtype. They may be left as they are if the scalar `stale` is false."""
        if not pairs or stale is not None and stale.is_cpu and not stale:
            return
        device, together, others = (pairs[0][0] if stale is None else stale).device, list[Pair](), list[Pair]()
        launches = runs_triton(device)
        for pair in pairs:
            fits = launches and all(each.device == device and is_aligned(each) for each in pair)
            (together if fits else others).append(pair)
        if others:
            torch._foreach_copy_([copy for _, copy in others], [source for source, _ in others])
        if together:
            self.in_one_launch(together, torch.ones((), dtype=torch.bool, device=device) if stale is None else stale)

    def in_one_launch(self, pairs: Sequence[Pair], stale: Tensor) -> None:
        from trl_fused.kernels.cast.kernel import cast_blocks

        table = self._blocks(
            [(source.data_ptr(), copy.data_ptr(), copy.numel()) for source, copy in pairs], stale.device
        )
        with torch.cuda.device(stale.device if stale.is_cuda else -1):
            cast_blocks[(len(table),)](table, stale, pairs[0][1].dtype == torch.bfloat16, _LANES)
