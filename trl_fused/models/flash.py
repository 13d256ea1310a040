"""PyTorch's variable-length flash attention as operators of our own.

PyTorch's operator counts as random, for its dropout. A compiled layer that recomputes it would save and restore the
generator's state, which a CUDA graph can't do.
"""

from typing import Any

import torch
from torch import Tensor


def fits_flash(query: Tensor, value: Tensor) -> bool:
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16) or torch.version.hip is not None:
        return False
    size, capability = query.shape[-1], torch.cuda.get_device_capability(query.device)
    largest = 256 if capability in ((8, 0), (9, 0)) else 192
    return capability[0] >= 8 and size == value.shape[-1] and size % 8 == 0 and size <= largest


@torch.library.custom_op("trl_fused::flash_attention", mutates_args=())
def flash_attention(
    query: Tensor,  # [T, heads, D]
    key: Tensor,  # [K, key heads, D]
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    longest: int,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp. The causal mask is aligned bottom right, so a segment sees its shared prefix."""
    out, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        *(part.contiguous() for part in (query, key, value)),
        *(query_starts, key_starts, longest, longest),
        return_debug_mask=False,
        **_settings(window, scale),
    )
    return out, logsumexp


@torch.library.custom_op("trl_fused::flash_attention_backward", mutates_args=())
def _flash_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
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


@flash_attention.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_flash_attention_backward.register_fake
def _backward_shapes(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(part.new_empty(part.shape) for part in (query, key, value))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_flash_attention_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


flash_attention.register_autograd(_backward, setup_context=_save)
