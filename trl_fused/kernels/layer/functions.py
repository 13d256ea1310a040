"""The kernels as autograd functions. Tensors are bf16, fp16 or fp32, and not empty."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trl_fused.kernels.layer import kernels

_BLOCK = 2048  # elements for each program
_NORM_PROGRAMS = 512  # each sums the weight's gradient over its own rows, so the order of the sum is fixed


class RMSNorm(torch.autograd.Function):
    """weight * rms_norm(states), for contiguous states [..., H] and weight [H]."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.eps, width = eps, len(weight)
        out = torch.empty_like(states, dtype=torch.promote_types(states.dtype, weight.dtype))
        n = states.numel() // width
        programs, tiles = _tiles(n, width)
        _launch(kernels.norm, programs, states, weight, out, n, eps, WIDTH=width, **tiles)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        width = states.shape[-1]
        n = states.numel() // width
        programs, tiles = _tiles(n, width)
        states_grad = torch.empty_like(states)
        sums = states.new_empty(min(programs, _NORM_PROGRAMS), width, dtype=torch.float32)
        tensors = (grad.contiguous(), states, weight.contiguous(), states_grad, sums)
        _launch(kernels.norm_backward, len(sums), *tensors, n, ctx.eps, WIDTH=width, **tiles)
        return states_grad, sums.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None, None


class Rotate(torch.autograd.Function):
    """The rotary embedding of states [1, heads, T, D] by halves, for constant cos and sin [1, T, D] of one dtype."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = states.dtype
        return _rotate(states, cos, sin, torch.promote_types(states.dtype, cos.dtype), transposed=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, ctx.dtype, transposed=True), None, None


class SwiGLU(torch.autograd.Function):
    """silu(gate) * up, for contiguous tensors of one shape and dtype."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out, n = torch.empty_like(gate), gate.numel()
        _launch(kernels.swiglu, -(-n // _BLOCK), gate, up, out, n, BLOCK=_BLOCK)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        inputs, n = [part.contiguous() for part in (grad, *ctx.saved_tensors)], grad.numel()
        grads = tuple(torch.empty_like(part) for part in inputs[1:])
        _launch(kernels.swiglu_backward, -(-n // _BLOCK), *inputs, *grads, n, BLOCK=_BLOCK)
        return grads


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    # `empty_like` keeps the order of the dimensions, and the last must stay innermost.
    if states.stride(3) != 1 or min(states.stride()[1:3]) < states.shape[3]:
        states = states.clone(memory_format=torch.contiguous_format)
    (_, heads, tokens, size), out = states.shape, torch.empty_like(states, dtype=dtype)
    programs, tiles = _tiles(heads * tokens, size // 2)
    arguments = (states, cos.contiguous(), sin.contiguous(), out, heads * tokens, *states.stride()[1:3])
    settings = {"HEADS": heads, "HALF": size // 2, "TRANSPOSED": transposed}
    _launch(kernels.rotate, programs, *arguments, *out.stride()[1:3], **settings, **tiles)
    return out


def _tiles(n: int, width: int) -> tuple[int, dict[str, int]]:
    """The number of programs for `n` rows, and their shape."""
    columns = 1 << (width - 1).bit_length()
    rows = max(1, _BLOCK // columns)
    return -(-n // rows), {"ROWS": rows, "COLUMNS": columns, "num_warps": min(16, rows * columns // 256)}


def _launch(kernel: Any, programs: int, *args: Any, **settings: Any) -> None:
    # Triton launches on the current device. Fusing a multiplication into an addition would skip its rounding.
    with torch.cuda.device(args[0].get_device()):
        kernel[(programs,)](*args, enable_fp_fusion=False, **settings)
