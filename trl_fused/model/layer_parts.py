"""Recognises the parts of a decoder layer that have a kernel, by what their code computes and not by their names."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

ROTARY = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Candidates:
    """A layer's parts that are worth asking about. Liger may replace their code at any time before training."""

    norms: list[nn.Module]
    mlps: list[nn.Module]
    rotary_homes: set[ModuleType]  # attention looks the function up in the module that defines it
    hub_functions: list[nn.Module]  # `kernels` wraps functions in these, and gives each a forward of its own


def find_candidates(layer: nn.Module) -> Candidates:
    modules = list(layer.modules())
    homes = filter(None, (sys.modules.get(type(module).__module__) for module in modules))
    return Candidates(
        [module for module in modules if isinstance(vars(module).get("variance_epsilon"), float)],
        [module for module in modules if "act_fn" in module._modules],
        {home for home in homes if ROTARY in vars(home)},
        [function for module in modules for function in vars(module).get("_kernel_funcs", {}).values()],
    )


def takes_every_kernel(parts: Candidates) -> bool:
    return any(map(is_rms_norm, parts.norms)) and any(map(is_swiglu, parts.mlps)) and bool(homes_of_own_rotary(parts))


def is_rms_norm(module: nn.Module) -> bool:
    # Liger and accelerate give single modules a forward of their own.
    return "forward" not in vars(module) and _normalizes(type(module).forward)


def is_swiglu(module: Any) -> bool:
    """The activation is not called, so it must have no hooks."""
    activation = module.act_fn
    return (
        type(activation) in (nn.SiLU, SiLUActivation)
        and not (activation._forward_hooks or activation._forward_pre_hooks)
        and not (activation._backward_hooks or activation._backward_pre_hooks)
        and "forward" not in vars(activation)
        and "forward" not in vars(module)
        and _gates(type(module).forward)
    )


def homes_of_own_rotary(parts: Candidates) -> list[ModuleType]:
    """Where the function is still the model's, and no kernel of Liger's or from the Hub."""
    if any("forward" in vars(function) for function in parts.hub_functions):
        return []
    return [home for home in parts.rotary_homes if getattr(vars(home)[ROTARY], "__module__", None) == home.__name__]


@cache
def rotates_halves(function: Callable[..., Any], size: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    """For heads of `size`, and the dtypes of the query, the key, cos and sin."""
    shapes = [(1, 4, 3, size), (1, 2, 3, size), (1, 3, size), (1, 3, size)]
    query, key, cos, sin = (each.to(dtype) for each, dtype in zip(_samples(shapes), dtypes, strict=True))
    turned = (torch.cat([-part[..., size // 2 :], part[..., : size // 2]], -1) for part in (query, key))
    expected = [part * cos + other * sin for part, other in zip((query, key), turned, strict=True)]
    return size % 2 == 0 and _returns(expected, function, query, key, cos, sin)


@cache
def _normalizes(forward: Callable[..., Any]) -> bool:
    """Whether `forward` reads nothing but the weight and the epsilon, and rounds before it applies the weight."""
    states, weight = _samples([(2, 4, 64), (64,)])
    for state_dtype, weight_dtype in ((torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float32,) * 2):
        norm, sample = SimpleNamespace(weight=weight.to(weight_dtype), variance_epsilon=0.3), states.to(state_dtype)
        unit = nn.functional.rms_norm(sample.float(), weight.shape, eps=norm.variance_epsilon).to(state_dtype)
        if not _returns(norm.weight * unit, forward, norm, sample):
            return False
    return True


class _Formula(str):
    """Goes through an MLP in place of a tensor. Unlike a sample, it can't miss a clamp at some large value."""

    def __mul__(self, other: Any) -> "_Formula":
        return _Formula(f"{self}*{other}")


@cache
def _gates(forward: Callable[..., Any]) -> bool:
    names = ("gate_proj", "up_proj", "down_proj", "act_fn")
    mlp = SimpleNamespace(**{name: lambda x, name=name: _Formula(f"{name}({x})") for name in names})
    try:
        return forward(mlp, _Formula("x")) == "down_proj(act_fn(gate_proj(x))*up_proj(x))"
    except Exception:
        return False


def _samples(shapes: list[tuple[int, ...]]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]


def _returns(expected: Any, function: Callable[..., Any], *args: Any) -> bool:
    try:
        torch.testing.assert_close(function(*args), expected, rtol=1e-6, atol=0)
    except Exception:
        return False
    return True
