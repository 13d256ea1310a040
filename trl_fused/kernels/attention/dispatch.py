"""Hands a call to the back end that suits it. Every back end returns contiguous tensors."""

import torch
from torch import Tensor

from trl_fused.compat.devices import FLOATS, runs_triton
from trl_fused.kernels.attention import torch_backend
from trl_fused.kernels.attention.long_backends import long_backend_for
from trl_fused.kernels.attention.tiles import LARGEST_HEAD_BYTES
from trl_fused.kernels.attention.types import Gradients, Problem


def fits_triton(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return dtype in FLOATS and head_size * dtype.itemsize <= LARGEST_HEAD_BYTES and runs_triton(device)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    if not _on_triton(problem):
        return torch_backend.forward(problem)
    from trl_fused.kernels.attention import merging, triton_backend

    dense = long_backend_for(problem)
    return triton_backend.forward(problem) if dense is None else merging.forward(problem, dense)


def backward(problem: Problem, out: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
    if not _on_triton(problem):
        return torch_backend.backward(problem, out, lse, grad)
    from trl_fused.kernels.attention import merging, triton_backend

    dense = long_backend_for(problem)
    results = out.contiguous(), lse.contiguous(), grad.contiguous()
    return triton_backend.backward(problem, *results) if dense is None else merging.backward(problem, dense, *results)


def _on_triton(problem: Problem) -> bool:
    query = problem.query
    return fits_triton(query.device, query.dtype, max(query.shape[2], problem.value.shape[2]))
