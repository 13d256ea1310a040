"""Attention on a row with long segments: its rectangles on a dense back end, and the remainder on Triton.

Outputs are merged by their log-sum-exp. Given the merged output and log-sum-exp, each part's backward pass yields its
share of the gradients. Sinks belong to the remainder. Sums are kept in float32, for one strip of queries at a time.
"""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from trl_fused.compat.attention_ops import DenseAttention
from trl_fused.kernels.attention import triton_backend
from trl_fused.kernels.attention.types import Gradients, Problem, Rectangle


def forward(problem: Problem, dense: DenseAttention) -> tuple[Tensor, Tensor]:
    out, lse = triton_backend.forward(problem, remainder=True)
    for rows, strip in _strips(problem):
        query, merged_lse = problem.query[rows].contiguous(), lse[:, rows].contiguous()
        for rectangle, (old, merged) in zip(strip, _running_sums(out[rows], len(strip)), strict=True):
            new, new_lse = dense.forward(query, *_keys(problem, rectangle), rectangle.causal, problem.scale)
            merged_lse = triton_backend.merge(old, merged_lse, new.contiguous(), new_lse.contiguous(), merged)
        lse[:, rows] = merged_lse
    return out, lse


def backward(problem: Problem, dense: DenseAttention, out: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
    grads = triton_backend.backward(problem, out, lse, grad, remainder=True)
    for rows, strip in _strips(problem):
        query, results = problem.query[rows].contiguous(), (out[rows], lse[:, rows].contiguous(), grad[rows])
        for rectangle, (old, total) in zip(strip, _running_sums(grads.query[rows], len(strip)), strict=True):
            shares = dense.backward(query, *_keys(problem, rectangle), *results, rectangle.causal, problem.scale)
            torch.add(old, shares[0], out=total)
            grads.key[rectangle.keys].add_(shares[1])
            grads.value[rectangle.keys].add_(shares[2])
    return grads._replace(key=grads.key.to(out.dtype), value=grads.value.to(out.dtype))


def _strips(problem: Problem) -> Iterator[tuple[slice, list[Rectangle]]]:
    """The rectangles, grouped by their queries."""
    edges = problem.visibility.rectangles
    assert edges is not None
    rectangles = map(Rectangle._make, edges.view(-1, 4).tolist())
    return ((rows, list(strip)) for rows, strip in groupby(rectangles, lambda rectangle: rectangle.queries))


def _running_sums(home: Tensor, terms: int) -> list[tuple[Tensor, Tensor]]:
    """For each term, where to read the sum so far and where to write it. It starts and ends in `home`."""
    between = [torch.empty_like(home, dtype=torch.float32)] * (terms - 1) if terms > 1 else []
    return list(zip([home, *between], [*between, home], strict=True))


def _keys(problem: Problem, rectangle: Rectangle) -> tuple[Tensor, Tensor]:
    return problem.key[rectangle.keys].contiguous(), problem.value[rectangle.keys].contiguous()
