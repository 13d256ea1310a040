"""Attention's autograd node, as a plain function and as operators that the compiler doesn't look into."""

from typing import Any

import torch
from torch import Tensor

from trl_fused.kernels.attention import dispatch
from trl_fused.kernels.attention.types import Gradients, Problem, Visibility, sum_dtype


def through_operators() -> bool:
    """The operators take more time on the host, so only compiled code calls them."""
    return torch.compiler.is_compiling()


def apply(problem: Problem, known: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    if not through_operators():
        return _Attention.apply(*problem, known)
    query, key, value, sinks, seen, scale, softcap = problem
    tables = (seen.ends, seen.positions, seen.order, seen.bounds, seen.rectangles, seen.window)
    out, lse = (None, None) if known is None else known
    return _forward_operator(query, key, value, sinks, out, lse, *tables, scale, softcap)


def _sinks_grad(sinks: Tensor | None, lse: Tensor, delta: Tensor) -> Tensor | None:
    return None if sinks is None else -((sinks[:, None] - lse).exp() * delta).sum(1).to(sinks.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        problem, known = Problem(*inputs[:-1]), inputs[-1]
        out, lse = dispatch.forward(problem) if known is None else (part.detach() for part in known)
        ctx.save_for_backward(*problem[:4], out, lse)
        ctx.settings = problem[4:]
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)  # or each backward pass would fill a gradient of `lse` with zeros
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        query, key, value, sinks, out, lse = ctx.saved_tensors
        grads = dispatch.backward(Problem(query, key, value, sinks, *ctx.settings), out, lse, grad)
        return *grads[:3], _sinks_grad(sinks if ctx.needs_input_grad[3] else None, lse, grads.delta), *[None] * 4


@torch.library.custom_op("trl_fused::tree_attention", mutates_args=())
def _forward_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    out: Tensor | None,
    lse: Tensor | None,
    ends: Tensor,
    positions: Tensor,
    order: Tensor,
    bounds: Tensor,
    rectangles: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    if out is not None and lse is not None:
        # An operator may not return its inputs.
        return out.clone(memory_format=torch.contiguous_format), lse.clone(memory_format=torch.contiguous_format)
    seen = Visibility(ends, positions, order, bounds, rectangles, window)
    return dispatch.forward(Problem(query, key, value, sinks, seen, scale, softcap))


@torch.library.custom_op("trl_fused::tree_attention_backward", mutates_args=())
def _backward_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    ends: Tensor,
    positions: Tensor,
    order: Tensor,
    bounds: Tensor,
    rectangles: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    seen = Visibility(ends, positions, order, bounds, rectangles, window)
    grads = dispatch.backward(Problem(query, key, value, None, seen, scale, softcap), out, lse, grad)
    return grads.query, grads.key, grads.value, grads.delta


@_forward_operator.register_fake
def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query.shape
    return query.new_empty(tokens, heads, value.shape[2]), query.new_empty(heads, tokens, dtype=sum_dtype(query.dtype))


@_backward_operator.register_fake
def _backward_shapes(query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, *_: Any) -> tuple[Any, ...]:
    return tuple(part.new_empty(part.shape) for part in (query, key, value, lse))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, out, lse = ctx.saved_tensors
    grads = Gradients(*_backward_operator(query, key, value, out, lse, grad, *ctx.settings))
    return *grads[:3], _sinks_grad(sinks if ctx.needs_input_grad[3] else None, lse, grads.delta), *[None] * 10


_forward_operator.register_autograd(_differentiate, setup_context=_save)
