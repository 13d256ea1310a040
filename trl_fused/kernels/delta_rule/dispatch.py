"""Hands a call to the back end that suits it. Every back end returns contiguous tensors."""

from types import ModuleType

import torch
from torch import Tensor

from trl_fused.compat.devices import runs_triton
from trl_fused.compat.rehearsal import is_rehearsal
from trl_fused.kernels.delta_rule import self_test, torch_backend
from trl_fused.kernels.delta_rule.layout import ChunkLayout
from trl_fused.kernels.delta_rule.types import Inputs

_LARGEST_KEY = 128


def fits_triton(key: Tensor, value: Tensor, normalize: bool) -> bool:
    if key.dtype not in (torch.bfloat16, torch.float16) or key.shape[-1] > _LARGEST_KEY or not runs_triton(key.device):
        return False
    shape = (*key.shape[-2:], *value.shape[-2:])
    return is_rehearsal() or self_test.passes(key.device, key.dtype, shape, normalize)


def forward(inputs: Inputs, layout: ChunkLayout, normalize: bool) -> Tensor:
    return _backend(inputs, normalize).forward(
        Inputs(*map(_plain, inputs)), ChunkLayout(*map(_plain, layout)), normalize
    )


def backward(inputs: Inputs, layout: ChunkLayout, normalize: bool, grad: Tensor) -> Inputs:
    given = Inputs(*map(_plain, inputs)), ChunkLayout(*map(_plain, layout))
    return _backend(inputs, normalize).backward(*given, normalize, _plain(grad))


def _backend(inputs: Inputs, normalize: bool) -> ModuleType:
    if not fits_triton(inputs.key, inputs.value, normalize):
        return torch_backend
    from trl_fused.kernels.delta_rule import triton_backend

    return triton_backend


def _plain(part: Tensor) -> Tensor:
    """For an address off 16 bytes, Triton would compile other kernels than the self-test ran."""
    return part.clone(memory_format=torch.contiguous_format) if part.data_ptr() % 16 else part.contiguous()
