"""Attention on a prefix tree whose tokens lie in one row, in depth-first order. This package knows tensors only."""

from trl_fused.kernels.attention.api import attend, has_kernel
from trl_fused.kernels.attention.long_backends import long_backend_name
from trl_fused.kernels.attention.tables import visibility
from trl_fused.kernels.attention.types import Visibility, mark_dynamic

__all__ = ["Visibility", "attend", "has_kernel", "long_backend_name", "mark_dynamic", "visibility"]
