"""PyTorch's variable-length flash attention over a packed row.

Each segment's keys are gathered from the row in the forward pass, and again in the backward pass: kept, they would take
twice the memory of the keys themselves, and a compiled layer would keep them even under gradient checkpointing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_fused.batch import PackedRow


def fits_flash(query: Tensor, value: Tensor) -> bool:
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16) or torch.version.hip is not None:
        return False
    size, capability = query.shape[-1], torch.cuda.get_device_capability(query.device)
    largest = 256 if capability in ((8, 0), (9, 0)) else 192
    return capability[0] >= 8 and size == value.shape[-1] and size % 8 == 0 and size <= largest


def flash_attention(
    query: Tensor,  # [T, heads, D]
    key: Tensor,  # [T, key heads, D]
    value: Tensor,
    row: PackedRow,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """The causal mask is aligned bottom right, so a segment sees its shared prefix."""
    attend = _forward_operator if torch.compiler.is_compiling() else _Uncompiled.apply
    indices = (row.key_tokens, row.own_keys, row.shared_keys, row.query_starts, row.key_starts)
    return attend(query, key, value, *indices, row.longest, window, scale)[0]


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_tokens: Tensor,
    own_keys: Tensor,
    shared_keys: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    longest: int,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    out, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        query.contiguous(),
        *(part.index_select(0, key_tokens) for part in (key, value)),
        *(query_starts, key_starts, longest, longest),
        return_debug_mask=False,
        **_settings(window, scale),
    )
    return out, logsumexp


def _gathered_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,  # [K, key heads, D]
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    longest: int,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._flash_attention_backward(
        *(part.contiguous() for part in (grad, query, key, value, out, logsumexp)),
        *(query_starts, key_starts, longest, longest),
        rng_state=query.new_empty(2, dtype=torch.uint64),  # not read without dropout
        unused=query.new_empty(0),
        **_settings(window, scale),
    )


def _settings(window: int | None, scale: float | None) -> dict[str, Any]:
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return {"dropout_p": 0.0, "is_causal": True, "scale": scale, **reach}


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:8], *output)
    ctx.settings = inputs[8:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, kernel: Callable[..., tuple[Tensor, ...]]) -> tuple[Tensor | None, ...]:
    query, key, value, key_tokens, own_keys, shared_keys, *others = ctx.saved_tensors
    key, value = (part.index_select(0, key_tokens) for part in (key, value))
    query_grad, *grads = kernel(grad, query, key, value, *others, *ctx.settings)
    # Gathers and doesn't scatter, as the gradient of keys outside every segment is left uninitialised.
    unshared, shared_keys = shared_keys[:, None, None] < 0, shared_keys.clamp(min=0)
    key_grad, value_grad = (
        part.index_select(0, own_keys) + part.index_select(0, shared_keys).masked_fill(unshared, 0) for part in grads
    )
    return query_grad, key_grad, value_grad, *[None] * 8


class _Uncompiled(torch.autograd.Function):
    """Takes less time on the host than the operators below."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad, _gathered_backward)


# PyTorch's operator counts as random, for its dropout. A compiled layer that recomputes it would save and restore the
# generator's state, which a CUDA graph can't do.
_forward_operator = torch.library.custom_op("trl_fused::flash_attention", _forward, mutates_args=())
_backward_operator = torch.library.custom_op("trl_fused::flash_attention_backward", _gathered_backward, mutates_args=())
_forward_operator.register_autograd(lambda ctx, grad, _: _backward(ctx, grad, _backward_operator), setup_context=_save)


@_forward_operator.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_backward_operator.register_fake
def _backward_shapes(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(part.new_empty(part.shape) for part in (query, key, value))
