"""PyTorch's RMS norm kernel in place of the six that transformers' usual norm launches, for uncompiled layers."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.models.patching import replaced


def usual_norms(layer: nn.Module) -> list[nn.Module]:
    norms = (module for module in layer.modules() if "variance_epsilon" in vars(module))
    return [norm for norm in norms if _is_usual(type(norm).forward)]


@contextmanager
def norm_kernels(norms: list[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for norm in norms:
            # Liger and accelerate give single modules a forward of their own.
            if "forward" not in vars(norm):
                stack.enter_context(replaced(norm, "forward", partial(_normalize, norm)))
        yield


def _normalize(norm: Any, hidden_states: Tensor) -> Tensor:
    # From torch 2.12, autocast would widen the input and the result to float32.
    with torch.autocast(hidden_states.device.type, enabled=False):
        return norm.weight * nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:], eps=norm.variance_epsilon)


@cache
def _is_usual(forward: Any) -> bool:
    """Whether `forward` reads nothing but the weight and the epsilon, and rounds exactly as `_normalize` does."""
    if list(inspect.signature(forward).parameters) != ["self", "hidden_states"]:
        return False
    states, weights = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0), device="cpu")
    for state_dtype, weight_dtype in ((torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float32,) * 2):
        norm, sample = SimpleNamespace(weight=weights[0].to(weight_dtype), variance_epsilon=0.3), states.to(state_dtype)
        try:
            torch.testing.assert_close(forward(norm, sample), _normalize(norm, sample), rtol=1e-6, atol=0)
        except Exception:
            return False
    return True
