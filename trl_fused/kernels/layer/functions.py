"""The kernels as autograd functions. Tensors are bf16, fp16 or fp32, and not empty."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trl_fused.kernels.layer import kernels
from trl_fused.kernels.layer.gating import Gating
from trl_fused.kernels.layer.gradient import ParameterGradient

_BLOCK = 2048  # elements for each program
_NORM_PROGRAMS = 512  # each sums the weight's gradient over its own rows, so the order of the sum is fixed


class NormSettings(NamedTuple):
    eps: float
    adds_one: bool = False  # to the weight
    rounds_last: bool = False  # to the states' dtype: after the product with the weight, and not before
    adds_to_grad: bool = False
    half: torch.dtype | None = None  # what a float32 result is given in


class RMSNorm(torch.autograd.Function):
    """rms_norm(states) times the weight, or 1 + weight, for contiguous states [..., H] and weight [H]."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, states: Tensor, settings: NormSettings) -> Tensor:
        return _normalize(ctx, weight, states, None, settings)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_normalize_backward(ctx, grad, None, None), None


class ResidualNorm(torch.autograd.Function):
    """The norm of states + addend, and that sum in the states' dtype. The sum's two gradients meet in the kernel."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, states: Tensor, addend: Tensor | None, settings: NormSettings
    ) -> tuple[Tensor, Tensor]:
        ctx.addend_dtype = None if addend is None else addend.dtype
        return _normalize(ctx, weight, states, addend, settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        is_narrower = ctx.addend_dtype not in (None, total_grad.dtype)
        narrow = total_grad.new_empty(total_grad.shape, dtype=ctx.addend_dtype) if is_narrower else None
        weight_grad, states_grad = _normalize_backward(ctx, grad, total_grad.contiguous(), narrow)
        return weight_grad, states_grad, states_grad if ctx.addend_dtype == total_grad.dtype else narrow, None


class Add(torch.autograd.Function):
    """For contiguous tensors of one shape, in the first one's dtype. PyTorch is slow where the dtypes differ."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, addend: Tensor) -> Tensor:
        out = torch.empty_like(states)
        _launch_in_blocks(kernels.add, states, addend, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


class Rotate(torch.autograd.Function):
    """The rotary embedding by halves of the first `width` elements of states [1, heads, T, D].

    cos and sin are constant, of one dtype, and [1, T, width] or [1, T, width / 2]. The result has `dtype`.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.dtype, ctx.width = states.dtype, width
        return _rotate(states, cos, sin, width, dtype, transposed=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, ctx.width, ctx.dtype, transposed=True), None, None, None, None


class TritonGating(Gating):
    """One launch in each direction."""

    takes_adapters = True

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        out = torch.empty_like(gate)
        self._launch(kernels.gating, gate, up, out)
        return out

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor, up_grad: Tensor, product: Tensor | None) -> Tensor:
        gate_grad = torch.empty_like(gate)
        outputs = (gate_grad, up_grad, gate_grad if product is None else product)
        self._launch(kernels.gating_backward, grad, gate, up, *outputs, PRODUCT=product is not None)
        return gate_grad

    def _launch(self, kernel: Any, *tensors: Tensor, **settings: Any) -> None:
        _launch_in_blocks(kernel, *tensors, GELU=self.activation == "gelu_tanh", **settings)


class Gate(torch.autograd.Function):
    """activation(gate) * up, for contiguous tensors of one shape and dtype."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gating = TritonGating(activation)
        return ctx.gating.forward(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, gate, up = (part.contiguous() for part in (grad, *ctx.saved_tensors))
        up_grad = torch.empty_like(up)
        return ctx.gating.backward(grad, gate, up, up_grad, None), up_grad, None


def add_rows(total: Tensor, rows: Tensor) -> None:
    """Adds the sum of contiguous `rows` [N, width] to `total` [width]. PyTorch takes several times as long."""
    (n, width), columns = rows.shape, 32 // rows.itemsize
    launch(kernels.add_rows, -(-width // columns), rows, total, n, WIDTH=width, ROWS=512, COLUMNS=columns, num_warps=16)


def _normalize(
    ctx: Any, weight: Tensor, states: Tensor, addend: Tensor | None, settings: NormSettings
) -> tuple[Tensor, Tensor]:
    """The result, and what was normalized."""
    width, total = len(weight), None if addend is None else torch.empty_like(states)
    n = states.numel() // width
    ctx.programs, tiles = _tiles(n, width)
    ctx.constants = {"WIDTH": width, "ADDS_ONE": settings.adds_one, "ROUNDS_LAST": settings.rounds_last, **tiles}
    ctx.parameter, ctx.settings = weight, settings
    dtype = states.dtype if settings.rounds_last else torch.promote_types(states.dtype, weight.dtype)
    out = torch.empty_like(states, dtype=settings.half or dtype if dtype == torch.float32 else dtype)
    launch(kernels.norm, ctx.programs, states, addend, total, weight, out, n, settings.eps, **ctx.constants)
    total = states if total is None else total
    ctx.save_for_backward(total, weight)
    return out, total


def _normalize_backward(
    ctx: Any, grad: Tensor, residual_grad: Tensor | None, addend_grad: Tensor | None
) -> tuple[Tensor | None, Tensor]:
    """The gradients of the weight and of the states."""
    states, weight = (each.contiguous() for each in ctx.saved_tensors)
    width, trained = states.shape[-1], ctx.needs_input_grad[0]
    programs, constants = ctx.programs, ctx.constants
    if trained:
        # Fewer warps leave less to add up across them.
        programs, constants = min(programs, _NORM_PROGRAMS), constants | {"num_warps": constants["num_warps"] // 2}
    states_grad = torch.empty_like(states)
    sums = states.new_empty(programs, width, dtype=torch.float32) if trained else states_grad
    tensors = (grad.contiguous(), residual_grad, states, weight, states_grad, addend_grad, sums)
    numbers = (states.numel() // width, ctx.settings.eps)
    launch(kernels.norm_backward, programs, *tensors, *numbers, TRAINED=trained, **constants)
    weight_grad = ParameterGradient(ctx.parameter, ctx.settings.adds_to_grad)
    if trained:
        weight_grad.add_rows(sums)
    return weight_grad.finish(), states_grad


def _launch_in_blocks(kernel: Any, *tensors: Tensor, **settings: Any) -> None:
    elements, width = tensors[0].numel(), tensors[0].shape[-1]
    launch(kernel, -(-elements // _BLOCK), *tensors, elements // width, WIDTH=width, BLOCK=_BLOCK, **settings)


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, width: int, dtype: torch.dtype, transposed: bool) -> Tensor:
    _, heads, tokens, size = states.shape
    unit = math.gcd(size, 16)
    # `empty_like` keeps the order of the dimensions, and the last must stay innermost.
    if states.stride(3) != 1 or any(stride < size or stride % unit for stride in states.stride()[1:3]):
        states = states.clone(memory_format=torch.contiguous_format)
    out = torch.empty_like(states, dtype=dtype)
    strides = [stride // unit for each in (states, out) for stride in each.stride()[1:3]]
    rest = power_of_two(max(1, size - width))
    programs, tiles = _tiles(heads * tokens, width // 2, rest)
    shapes = {"UNIT": unit, "HEADS": heads, "SIZE": size, "HALF": width // 2, "ANGLES": cos.shape[2], "REST": rest}
    # Otherwise PyTorch multiplies in float32.
    settings = {"ROUNDS": states.dtype == cos.dtype == dtype, "TRANSPOSED": transposed, **shapes, **tiles}
    tensors = (states, cos.contiguous(), sin.contiguous(), out)
    launch(kernels.rotate, programs, *tensors, heads * tokens, *strides, **settings)
    return out


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tiles(n: int, width: int, widest: int = 1) -> tuple[int, dict[str, int]]:
    """The number of programs for `n` rows, and their shape. They may also hold a block that is `widest` wide."""
    columns = power_of_two(width)
    span = max(columns, widest)
    rows = max(1, _BLOCK // span)
    return -(-n // rows), {"ROWS": rows, "COLUMNS": columns, "num_warps": min(16, rows * span // 256)}


def launch(kernel: Any, programs: int, *args: Any, **settings: Any) -> None:
    # Triton launches on the current device. Fusing a multiplication into an addition would skip its rounding.
    with torch.cuda.device(args[0].get_device()):
        kernel[(programs,)](*args, enable_fp_fusion=False, **settings)
