"""The kernels as autograd functions. Tensors are bf16, fp16 or fp32, and not empty."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trl_fused.kernels.layer import kernels
from trl_fused.kernels.layer.gating import Gating
from trl_fused.kernels.layer.gradient import ParameterGradient

_BLOCK = 2048  # elements for each program
_NORM_PROGRAMS = 512  # each sums the weight's gradient over its own rows, so the order of the sum is fixed


class RMSNorm(torch.autograd.Function):
    """rms_norm(states) times the weight, or 1 + weight, for contiguous states [..., H] and weight [H].

    The one rounding to the states' dtype comes before that product, or after it if `rounds_last`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        eps: float,
        adds_one: bool = False,
        rounds_last: bool = False,
        adds_to_grad: bool = False,
    ) -> Tensor:
        ctx.save_for_backward(states, weight)
        width = weight.shape[0]
        n = states.numel() // width
        programs, tiles = _tiles(n, width)
        settings = {"WIDTH": width, "ADDS_ONE": adds_one, "ROUNDS_LAST": rounds_last, **tiles}
        ctx.eps, ctx.programs, ctx.settings = eps, programs, settings
        ctx.parameter, ctx.adds_to_grad = weight, adds_to_grad
        dtype = states.dtype if rounds_last else torch.promote_types(states.dtype, weight.dtype)
        out = torch.empty_like(states, dtype=dtype)
        launch(kernels.norm, programs, states, weight, out, n, eps, **settings)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = (each.contiguous() for each in ctx.saved_tensors)
        width, trained = states.shape[-1], ctx.needs_input_grad[1]
        programs, settings = ctx.programs, ctx.settings
        if trained:
            # Fewer warps leave less to add up across them.
            programs, settings = min(programs, _NORM_PROGRAMS), settings | {"num_warps": settings["num_warps"] // 2}
        states_grad = torch.empty_like(states)
        sums = states.new_empty(programs, width, dtype=torch.float32) if trained else states_grad
        arguments = (grad.contiguous(), states, weight, states_grad, sums, states.numel() // width, ctx.eps)
        launch(kernels.norm_backward, programs, *arguments, TRAINED=trained, **settings)
        weight_grad = ParameterGradient(ctx.parameter, ctx.adds_to_grad)
        if trained:
            weight_grad.add_rows(sums)
        return states_grad, weight_grad.finish(), None, None, None, None


class Rotate(torch.autograd.Function):
    """The rotary embedding by halves of the first `width` elements of states [1, heads, T, D].

    cos and sin are constant, of one dtype, and [1, T, width] or [1, T, width / 2]. The result has the wider of the
    dtypes, or that of the states if `keeps_dtype`.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, width: int, keeps_dtype: bool = False) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.dtype, ctx.width = states.dtype, width
        dtype = states.dtype if keeps_dtype else torch.promote_types(states.dtype, cos.dtype)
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
        elements, width = tensors[0].numel(), tensors[0].shape[-1]
        settings |= {"WIDTH": width, "GELU": self.activation == "gelu_tanh", "BLOCK": _BLOCK}
        launch(kernel, -(-elements // _BLOCK), *tensors, elements // width, **settings)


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
    launch(kernels.add_rows, -(-width // columns), rows, total, n, WIDTH=width, ROWS=512, COLUMNS=columns, num_warps=8)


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
    # PyTorch multiplies tensors of two different dtypes in float32.
    settings = {"ROUNDS": states.dtype == cos.dtype, "TRANSPOSED": transposed, **shapes, **tiles}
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
