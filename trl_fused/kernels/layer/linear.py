"""A linear layer, dense or quantized, with its LoRA adapter as one autograd function. It runs on every device."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trl_fused.compat.autograd import fills_every_gradient
from trl_fused.compat.linears import Projection
from trl_fused.kernels.layer.projection import (
    Products,
    ProjectionGradients,
    as_rows,
    cast_factors,
    check_unedited,
    edits,
)
from trl_fused.kernels.layer.shared_input import GradientSum, SharedInput


def linear(
    states: Tensor,
    projection: Projection,
    autocast: torch.dtype | None = None,
    adds_to_grad: bool = False,
    shared: SharedInput | None = None,
) -> Tensor:
    """[..., in] to [..., out], in `autocast`'s dtype or else in that of the states."""
    states, total = (shared or SharedInput()).prepare(states, autocast or states.dtype, sums=adds_to_grad)
    return _Linear.apply(states, projection, autocast, adds_to_grad, total, *projection.parameters)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        projection: Projection,
        autocast: torch.dtype | None,
        adds_to_grad: bool,
        total: GradientSum | None,
        *parameters: Tensor | None,
    ) -> Tensor:
        factors = cast_factors(projection, autocast)
        out = states.new_empty(*states.shape[:-1], projection.width)
        reduced = Products(projection, factors, states.dtype).forward(as_rows(states), as_rows(out))
        weight_needed, _, lora_a_needed, _ = ctx.needs_input_grad[5:]
        ctx.save_for_backward(states if weight_needed or lora_a_needed else None, reduced, *factors)
        ctx.projection, ctx.shape, ctx.edits = projection, states.shape, edits(projection)
        ctx.adds_to_grad, ctx.total = adds_to_grad, total
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_unedited(ctx.edits, ctx.projection)
        states, reduced, *factors = ctx.saved_tensors
        grad = as_rows(grad.contiguous())
        total: Any = ctx.total if fills_every_gradient() else None
        adds = total is not None and total.value is not None
        states_grad = total.value if adds else grad.new_empty(ctx.shape) if ctx.needs_input_grad[0] else None
        products = Products(ctx.projection, factors, grad.dtype)
        reduced_grad = products.backward(grad, None if states_grad is None else as_rows(states_grad), adds)
        if total is not None:
            total.value, states_grad = states_grad, None
        gradients = ProjectionGradients(ctx.projection, ctx.needs_input_grad[5:], ctx.adds_to_grad)
        gradients.add(grad, None if states is None else as_rows(states.contiguous()), reduced, reduced_grad)
        return states_grad, None, None, None, None, *gradients.finish()
