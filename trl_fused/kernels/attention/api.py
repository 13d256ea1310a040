"""The public call."""

import torch
from torch import Tensor

from trl_fused.kernels.attention import dispatch, function
from trl_fused.kernels.attention.types import Problem, Visibility


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    known: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Softmax attention in memory that is linear in T. Under autocast it runs in autocast's dtype.

    Args:
        query: [T, heads, D].
        key: [T, key heads, D]. Neighbouring query heads share a key head.
        value: [T, key heads, Dv].
        visibility: which keys each query sees.
        scale: multiplies the products of queries and keys.
        softcap: turns a score s into `softcap * tanh(s / softcap)`.
        sinks: [heads] one more score in each softmax, which has no value.
        known: what an earlier call on the same inputs returned, detached. It is returned again, with a gradient.

    Returns:
        The output [T, heads, Dv], and the log-sum-exp of the scores and the sink [heads, T], which has no gradient and
        is float32 (float64 for float64 inputs).
    """
    query, key, value = (part.to(_compute_dtype(part)) for part in (query, key, value))
    problem = Problem(query, key, value, sinks, visibility, scale, softcap)
    _check(problem, known)
    return function.apply(problem, known)


def has_kernel(query: Tensor, value: Tensor) -> bool:
    """Whether the Triton kernels take these. Other inputs run in plain PyTorch, which a CUDA graph can't capture."""
    return dispatch.fits_triton(query.device, _compute_dtype(query), max(query.shape[-1], value.shape[-1]))


def _compute_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    cast = tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if cast else tensor.dtype


def _check(problem: Problem, known: tuple[Tensor, Tensor] | None) -> None:
    """The kernels would read out of bounds rather than fail."""
    query, key, value, sinks, visibility, scale, softcap = problem
    tokens, (_, heads, size), (_, key_heads, value_size) = visibility.ends.shape[0], query.shape, value.shape
    if not query.shape[0] == value.shape[0] == tokens or key.shape != (tokens, key_heads, size) or heads % key_heads:
        shapes = f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
        raise ValueError(f"The shapes of {shapes} don't fit each other or the row's {tokens} tokens.")
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(f"query, key and value need one dtype, but have {query.dtype}, {key.dtype} and {value.dtype}.")
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks must have the shape ({heads},), but have {tuple(sinks.shape)}.")
    if scale <= 0 or (softcap is not None and softcap <= 0):
        raise ValueError(f"scale and softcap must be positive, but are {scale} and {softcap}.")
    if known is not None:
        out, lse = known
        if out.shape != (tokens, heads, value_size) or out.dtype != query.dtype or lse.shape != (heads, tokens):
            raise ValueError("known must be the output and the log-sum-exp of a call on the same inputs.")
