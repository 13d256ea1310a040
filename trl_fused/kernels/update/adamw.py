"""AdamW with low bits, in 12 bytes a weight: in one launch where Triton runs, and piece by piece elsewhere."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from trl_fused.compat.devices import runs_triton
from trl_fused.kernels.parts import up_to
from trl_fused.kernels.update.low_bits import joined, split_into

_BLOCK = 2048
_CPU_PIECE, _PIECE = 2**16, 2**24  # in PyTorch: what stays in a CPU's cache, and what is worth a launch


class Slots(NamedTuple):
    """Of one weight, all in its shape."""

    weight: Tensor  # bf16 or fp16
    grad: Tensor  # likewise
    low: Tensor  # int16
    mean: Tensor  # bf16
    square: Tensor  # float32, as a decay of 0.999 is less than bf16's rounding


class Rates(NamedTuple):
    decay: float  # what a weight is multiplied by
    beta1: float
    beta2: float
    size: float  # of the step
    correction: float  # of the root of the squares
    eps: float

    @staticmethod
    def of(step: float, lr: float, betas: Sequence[float], eps: float, weight_decay: float) -> "Rates":
        first, second = map(float, betas)
        return Rates(1 - lr * weight_decay, first, second, lr / (1 - first**step), (1 - second**step) ** -0.5, eps)


def adamw(weights: Sequence[Slots], rates: Rates, factor: Tensor | None = None) -> None:
    """All on one device and in one dtype. The gradients are read as if they had been multiplied by `factor`."""
    together, others, launches = list[Slots](), list[Slots](), runs_triton(weights[0].weight.device)
    for slots in weights:
        fits = launches and all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in slots)
        (together if fits else others).append(slots)
    in_pieces(others, rates, factor)
    if together:
        in_one_launch(together, rates, factor)


def in_pieces(weights: Sequence[Slots], rates: Rates, factor: Tensor | None = None) -> None:
    """Large weights are cut, and small ones joined."""
    size, pieces = _CPU_PIECE if weights and weights[0].weight.is_cpu else _PIECE, list[Slots]()
    for slots in weights:
        if all(each.is_contiguous() for each in slots):
            pieces += map(Slots._make, zip(*(each.view(-1).split(size) for each in slots), strict=True))
        else:
            _update(slots, rates, factor)
    for part in up_to(size, pieces, lambda each: each.weight.numel()):
        _update_together(part, rates, factor) if part[1:] else _update(part[0], rates, factor)


def _update_together(pieces: list[Slots], rates: Rates, factor: Tensor | None) -> None:
    whole, sizes = Slots._make(map(torch.cat, zip(*pieces, strict=True))), [len(each.weight) for each in pieces]
    _update(whole, rates, factor)
    for name in ("weight", "low", "mean", "square"):
        torch._foreach_copy_([getattr(each, name) for each in pieces], getattr(whole, name).split(sizes))


def _update(slots: Slots, rates: Rates, factor: Tensor | None) -> None:
    weight, grad, low, mean, square = slots
    whole, grad = joined(weight, low), (grad if factor is None else grad * factor).float()
    exact_mean = mean.float().lerp_(grad, 1 - rates.beta1)
    square.mul_(rates.beta2).addcmul_(grad, grad, value=1 - rates.beta2)
    root = square.sqrt().mul_(rates.correction).add_(rates.eps)
    split_into(weight, low, whole.mul_(rates.decay).addcdiv_(exact_mean, root, value=-rates.size))
    mean.copy_(exact_mean)


def in_one_launch(weights: Sequence[Slots], rates: Rates, factor: Tensor | None = None) -> None:
    from trl_fused.kernels.update.kernel import adamw_blocks

    device, sizes = weights[0].weight.device, tuple(each.weight.numel() for each in weights)
    rows = [[*(each.data_ptr() for each in slots), size] for slots, size in zip(weights, sizes, strict=True)]
    table = torch.tensor(rows, pin_memory=device.type == "cuda").to(device, non_blocking=True)
    blocks, is_bf16 = _blocks(sizes, device), weights[0].weight.dtype == torch.bfloat16
    # The complements are taken here, in float64.
    numbers = (rates.decay, 1 - rates.beta1, rates.beta2, 1 - rates.beta2, *rates[3:])
    factor = torch.ones((), device=device) if factor is None else factor.float()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        adamw_blocks[(len(blocks),)](table, blocks, factor, *map(float, numbers), is_bf16, _BLOCK, num_warps=8)


@lru_cache(maxsize=16)
def _blocks(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """[blocks, (weight, block of that weight)]"""
    counts = (torch.tensor(sizes) + _BLOCK - 1) // _BLOCK
    owners = torch.repeat_interleave(counts)
    return torch.stack([owners, torch.arange(len(owners)) - (counts.cumsum(0) - counts)[owners]], 1).int().to(device)
