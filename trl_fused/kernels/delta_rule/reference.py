"""The definition of the gated delta rule, a token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_fused.kernels.delta_rule.types import NORM_EPSILON


def recurrence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    parents: Sequence[int],
    normalize: bool = False,
) -> Tensor:
    """`gated_delta_rule` in float64. `parents` names the token before each one, or -1. Keeps every token's state."""
    query, key, value, log_decay, beta = (part.double() for part in (query, key, value, log_decay, beta))
    query, key = (part.repeat_interleave(value.shape[1] // part.shape[1], 1) for part in (query, key))
    if normalize:
        query, key = (part * (part.square().sum(2, keepdim=True) + NORM_EPSILON).rsqrt() for part in (query, key))
    states = {-1: value.new_zeros(*key.shape[1:], value.shape[2])}  # [heads, D, Dv]
    outputs = []
    for token, (q, k, v, g, b) in enumerate(zip(query, key, value, log_decay, beta, strict=True)):
        state = states[parents[token]] * g.exp()[:, None, None]
        error = v[:, None] - k[:, None] @ state
        states[token] = state + b[:, None, None] * k[:, :, None] * error
        outputs.append((q[:, None] @ states[token])[:, 0])
    return torch.stack(outputs) * query.shape[2] ** -0.5
