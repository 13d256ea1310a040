"""Attention for a GPU without our kernel: PyTorch's own, on the tree's whole sequences, in a few calls.

A graph needs fixed shapes, and takes the whole row under a mask.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from trl_fused.compat.devices import without_cudnn_attention
from trl_fused.kernels.attention import Visibility

MOST_TOKENS = 16_384  # of one call
_MOST_KEPT = 1.75  # times the row's tokens


def attend_in_batches(
    query: Tensor, key: Tensor, value: Tensor, tables: tuple[Tensor, ...], window: int | None, scale: float
) -> Tensor:
    """Takes and gives [T, heads, D]. `tables` are those of `leaf_sequences`."""
    places, *groups = tables
    attend = partial(_attend, window=window, scale=scale)
    if torch.is_grad_enabled() and sum(each.numel() for each in groups) > _MOST_KEPT * len(places):
        # Otherwise a long shared prefix would be kept once for each of its sequences.
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    outputs = [attend(query, key, value, tokens) for tokens in groups]
    return (torch.cat(outputs) if outputs[1:] else outputs[0]).index_select(0, places)


def _attend(query: Tensor, key: Tensor, value: Tensor, tokens: Tensor, window: int | None, scale: float) -> Tensor:
    flat, heads = tokens.flatten(), query.shape[1]

    def in_batch(part: Tensor) -> Tensor:
        return _with_heads(part.index_select(0, flat), heads).view(*tokens.shape, heads, -1).transpose(1, 2)

    width, mask = tokens.shape[1], None
    if window is not None and window < width:
        mask = torch.ones(width, width, dtype=torch.bool, device=tokens.device).tril().triu(1 - window)
    with without_cudnn_attention():
        query, key, value = map(in_batch, (query, key, value))
        out = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    return out.transpose(1, 2).flatten(0, 1)


def row_mask(seen: Visibility, dtype: torch.dtype) -> Tensor:
    """[T, T], to add to the scores."""
    places = torch.arange(len(seen.ends), device=seen.ends.device)
    hidden = ~seen.sees(places[:, None], places)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def attend_in_row(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Takes and gives [T, heads, D]. It computes all T^2 scores."""
    query, key, value = _as_one_sequence(query, key, value)
    with without_cudnn_attention():
        return scaled_dot_product_attention(query, key, value, mask, scale=scale).squeeze(0).transpose(0, 1)


def can_attend_in_row(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Without storing the scores."""
    if not query.is_cuda:
        return False
    query, key, value = _as_one_sequence(query, key, value)
    call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, False)
    return torch.backends.cuda.can_use_efficient_attention(call)


def _as_one_sequence(query: Tensor, *others: Tensor) -> list[Tensor]:
    return [_with_heads(part, query.shape[1]).transpose(0, 1)[None] for part in (query, *others)]


def _with_heads(part: Tensor, heads: int) -> Tensor:
    """The kernels for older GPUs want a key head for each query head."""
    return part if part.shape[1] == heads else part.repeat_interleave(heads // part.shape[1], 1)
