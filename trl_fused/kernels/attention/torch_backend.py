"""The kernels' twin in plain PyTorch: a chunk of queries at a time, against the keys that any of them sees."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trl_fused.compat.devices import widest_float
from trl_fused.kernels.attention.types import Gradients, Problem, Visibility, sum_dtype

_QUERIES = 128


class _Chunk(NamedTuple):
    """Q queries and their K keys. The G query heads of a key head are stacked, so that no key is repeated."""

    rows: slice
    columns: Tensor  # [K]
    query: Tensor  # [key heads, G * Q, D], scaled
    key: Tensor  # [key heads, K, D]
    value: Tensor  # [key heads, K, Dv]
    scores: Tensor  # [key heads, G * Q, K], -inf where hidden


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    query, value, sinks = problem.query, problem.value, problem.sinks
    tokens, heads, _ = query.shape
    out = query.new_empty(tokens, heads, value.shape[2])
    lse = query.new_empty(heads, tokens, dtype=sum_dtype(query.dtype))
    # Rounded from float64, a token's result doesn't depend on what else is in the row, so equal models tie exactly.
    wide = widest_float(query.device) if query.is_cpu else lse.dtype
    with torch.autocast(query.device.type, enabled=False):
        for chunk in _chunks(problem, wide):
            peak = chunk.scores.amax(2, keepdim=True)
            weights = chunk.scores.sub_(peak).exp_()
            total = weights.sum(2, keepdim=True)
            own = (peak + total.log()).view(heads, -1)
            if sinks is not None:
                total = total * (1 + (sinks[:, None] - own).exp().view_as(total))
                own = torch.logaddexp(own, sinks[:, None].to(own.dtype))
            out[chunk.rows] = _unstacked(weights @ chunk.value / total, heads)
            lse[:, chunk.rows] = own
    return out, lse


def backward(problem: Problem, out: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
    query, key, value, _, _, scale, softcap = problem
    heads, key_heads = query.shape[1], key.shape[1]
    query_grad, delta = query.new_empty(query.shape), lse.new_empty(lse.shape)
    key_grad, value_grad = lse.new_zeros(key.shape), lse.new_zeros(value.shape)
    with torch.autocast(query.device.type, enabled=False):
        for chunk in _chunks(problem, lse.dtype):
            out_grad = _stacked(grad[chunk.rows], key_heads)
            mean = (out_grad * _stacked(out[chunk.rows], key_heads)).sum(2, keepdim=True)
            score_grad = (out_grad @ chunk.value.mT).sub_(mean)
            if softcap is not None:
                score_grad *= (1 - (chunk.scores / softcap).square_()).clamp_(min=0)
            weights = chunk.scores.sub_(lse[:, chunk.rows].reshape(key_heads, -1, 1)).exp_()
            score_grad *= weights
            query_grad[chunk.rows] = _unstacked(score_grad @ chunk.key * scale, heads)
            key_grad.index_add_(0, chunk.columns, (score_grad.mT @ chunk.query).transpose(0, 1))
            value_grad.index_add_(0, chunk.columns, (weights.mT @ out_grad).transpose(0, 1))
            delta[:, chunk.rows] = mean.view(heads, -1)
    return Gradients(query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), delta)


def _chunks(problem: Problem, dtype: torch.dtype) -> Iterator[_Chunk]:
    tokens, key_heads, _ = problem.key.shape
    for start in range(0, tokens, _QUERIES):
        rows = slice(start, min(start + _QUERIES, tokens))
        columns, visible = _visible(problem.visibility, rows)
        query = _stacked(problem.query[rows], key_heads).to(dtype) * problem.scale
        key, value = (part[columns].to(query.dtype).transpose(0, 1) for part in (problem.key, problem.value))
        scores = query @ key.mT
        if problem.softcap is not None:
            scores.div_(problem.softcap).tanh_().mul_(problem.softcap)
        # On the CPU, adding takes a fraction of the time of `masked_fill_`.
        scores.view(-1, *visible.shape).add_(torch.where(visible, 0.0, -torch.inf))
        yield _Chunk(rows, columns, query, key, value, scores)


def _visible(seen: Visibility, rows: slice) -> tuple[Tensor, Tensor]:
    """The keys [K] that any of these queries sees, and which query sees which [Q, K]."""
    queries = torch.arange(rows.start, rows.stop, device=seen.ends.device)[:, None]
    keys = (seen.ends[: rows.stop] > rows.start).nonzero()[:, 0]
    visible = seen.sees(queries, keys)
    if seen.window is None:
        return keys, visible
    used = visible.any(0)
    return keys[used], visible[:, used]


def _stacked(part: Tensor, key_heads: int) -> Tensor:
    """[Q, heads, D] to [key heads, G * Q, D], in at least float32."""
    return part.transpose(0, 1).reshape(key_heads, -1, part.shape[2]).to(sum_dtype(part.dtype))


def _unstacked(part: Tensor, heads: int) -> Tensor:
    return part.view(heads, -1, part.shape[2]).transpose(0, 1)
