"""Attention for a GPU without our kernel: PyTorch's own, on the tree's whole sequences, in a few calls."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from trl_fused.compat.devices import without_cudnn_attention

MOST_TOKENS = 16_384  # of one call


def suits(device: torch.device) -> bool:
    """A CPU loses nothing on many small operations, and gains from computing each prefix once."""
    return device.type != "cpu"


def attend_in_batches(
    query: Tensor, key: Tensor, value: Tensor, tables: tuple[Tensor, ...], window: int | None, scale: float
) -> Tensor:
    """Takes and gives [T, heads, D]. `tables` are those of `leaf_sequences`."""
    places, *groups = tables
    attend = partial(_attend, window=window, scale=scale)
    if torch.is_grad_enabled():
        # Otherwise a shared prefix would be kept once for each of its sequences.
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([attend(query, key, value, tokens) for tokens in groups]).index_select(0, places)


def _attend(query: Tensor, key: Tensor, value: Tensor, tokens: Tensor, window: int | None, scale: float) -> Tensor:
    # The kernels for older GPUs want a key head for each query head.
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    parts = (part.index_select(0, tokens.flatten()).unflatten(0, tokens.shape) for part in (query, key, value))
    query, key, value = (part.transpose(1, 2) for part in parts)
    width, mask = tokens.shape[1], None
    if window is not None and window < width:
        mask = torch.ones(width, width, dtype=torch.bool, device=tokens.device).tril().triu(1 - window)
    with without_cudnn_attention():
        out = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    return out.transpose(1, 2).flatten(0, 1)
