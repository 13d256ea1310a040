"""An embedding that adds to the rows of `.grad` that it used, where autograd would fill and add a whole table."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trl_fused.kernels.layer.gradient import ParameterGradient

_sums_by_id = torch.ops.aten.embedding_dense_backward


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding_id = weight, -1 if padding_id is None else padding_id % len(weight)
        return torch.embedding(weight, ids)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,), target = ctx.saved_tensors, ParameterGradient(ctx.weight, adds_to_grad=True).target
        # The deterministic `index_add_` may wait for the device.
        if target is None or target.is_sparse or torch.are_deterministic_algorithms_enabled():
            return None, _sums_by_id(grad, ids, len(ctx.weight), ctx.padding_id, False), None
        ordered = ids.flatten().sort().values
        # An id's sum is at its first place. The others add zeros, so the order of the additions doesn't matter.
        sums = _sums_by_id(grad, torch.searchsorted(ordered, ids.contiguous()), len(ordered), -1, False)
        if ctx.padding_id >= 0:
            sums.masked_fill_((ordered == ctx.padding_id)[:, None], 0)
        target.index_add_(0, ordered, sums.to(target.dtype))
        return None, None, None
