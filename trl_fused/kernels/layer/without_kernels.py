"""Norms and the rotary embedding for a GPU without our kernels, in far fewer of PyTorch's operations than a model's."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import rms_norm


def suits(device: torch.device) -> bool:
    """A CPU loses nothing on many small operations."""
    return device.type != "cpu"


def norm(states: Tensor, weight: Tensor, eps: float, adds_one: bool, rounds_last: bool) -> Tensor:
    """As `functions.RMSNorm`."""
    if rounds_last or states.dtype == torch.float32:
        gain = weight.float() + 1 if adds_one else weight.float()
        return rms_norm(states.float(), weight.shape, gain, eps).to(states.dtype)
    return weight * rms_norm(states, weight.shape, None, eps).to(states.dtype)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, keeps_dtype: bool) -> tuple[Tensor, ...]:
    """Of whole heads [1, heads, T, D], with constant cos and sin [1, T, D]."""
    return _Rotate.apply(query, key, cos, sin, keeps_dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, keeps_dtype: bool
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        turned = (_turn(each, cos, first, second, -1) for each in (query, key))
        return tuple(out.to(each.dtype) if keeps_dtype else out for out, each in zip(turned, (query, key), strict=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return *(_turn(each, cos, second, first, 1) for each in grads), None, None, None


def _turn(states: Tensor, cos: Tensor, upper: Tensor, lower: Tensor, sign: int) -> Tensor:
    out = states * cos
    (first, second), halves = states.chunk(2, -1), out.chunk(2, -1)
    halves[0].addcmul_(second, upper, value=sign)
    halves[1].addcmul_(first, lower, value=-sign)
    return out
