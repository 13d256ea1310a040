"""Recognises the parts of a decoder layer that have a kernel, by what their code computes and not by their names."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation

from trl_fused.compat.linears import (
    can_bypass,
    children_of,
    hub_functions_of,
    is_adapter,
    is_readable,
    kind_of,
)

ROTARY = "apply_rotary_pos_emb"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_EPSILONS = ("variance_epsilon", "eps")


@dataclass(frozen=True)
class Candidates:
    """A layer's parts that are worth asking about. Liger may replace their code at any time before training."""

    norms: list[nn.Module]
    mlps: list[nn.Module]  # with an `act_fn`
    other_mlps: list[nn.Module]  # with an `activation_fn`
    linears: list[nn.Module]  # dense or quantized, outside adapters
    adapters: list[nn.Module]  # PEFT's layers
    rotary_modules: set[ModuleType]  # attention looks the function up in the Python module that defines it
    hub_functions: list[nn.Module]
    tokenwise: dict[Any, bool] = field(default_factory=dict)  # what `tokenwise.is_tokenwise` has found so far
    residual_forms: dict[Any, Any] = field(default_factory=dict)  # and `residuals.residual_form`


class NormForm(NamedTuple):
    epsilon: str  # the attribute's name
    adds_one: bool  # to the weight
    rounds_last: bool  # after the product with the weight, and not before


class RotaryForm(NamedTuple):
    width: int  # how many of a head's first elements turn: as many as cos has, or twice as many
    keeps_dtype: bool  # where cos has a wider one


def find_candidates(layer: nn.Module) -> Candidates:
    modules = list(layer.modules())
    defining_modules = filter(None, (sys.modules.get(type(module).__module__) for module in modules))
    adapters = list(filter(is_adapter, modules))
    in_adapters = {module for adapter in adapters for module in adapter.modules()}
    return Candidates(
        norms=list(filter(may_be_norm, modules)),
        mlps=[each for each in modules if "act_fn" in children_of(each)],
        other_mlps=[
            each for each in modules if children_of(each).keys() & {"act_fn", "activation_fn"} == {"activation_fn"}
        ],
        linears=[each for each in modules if kind_of(each) and each not in in_adapters],
        adapters=adapters,
        rotary_modules={each for each in defining_modules if ROTARY in vars(each)},
        hub_functions=[function for module in modules for function in hub_functions_of(module)],
    )


def may_be_norm(module: nn.Module) -> bool:
    """torch's own norms are single kernels already."""
    return bool(_epsilon_name(module)) and not type(module).__module__.startswith("torch.nn.")


def takes_every_kernel(parts: Candidates) -> bool:
    """Whether the layer has norms, a rotary embedding and a gated MLP, and all of those and its adapters are fused."""
    rotaries = [vars(module)[ROTARY] for module in modules_with_own_rotary(parts)]
    return (
        bool(parts.norms and parts.mlps and rotaries)
        and all(map(norm_form, parts.norms))
        and all(map(gate_activation, parts.mlps))
        and all(any(rotary_form(each, 16, angles, (torch.float32,) * 4) for angles in (16, 8)) for each in rotaries)
        and all("forward" not in vars(adapter) and is_readable(adapter) for adapter in parts.adapters)
    )


def norm_form(module: nn.Module) -> NormForm | None:
    """Which RMS norm the module is, if it is one."""
    # Liger and accelerate give single modules a forward of their own.
    epsilon = None if "forward" in vars(module) else _epsilon_name(module)
    owner: Any = type(module)
    return _probe_norm(owner, owner.forward, epsilon) if epsilon else None


def gate_activation(module: nn.Module) -> str | None:
    """For down(activation(gate(x)) * up(x)), "silu" or "gelu_tanh". The activation won't be called."""
    activation = children_of(module).get("act_fn")
    if activation is None or "forward" in vars(module) or not (can_bypass(activation) and _gates(type(module).forward)):
        return None
    if type(activation) in (nn.SiLU, SiLUActivation):
        return "silu"
    if type(activation) is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else None
    # Its other form is written out in Python, and rounds at every step.
    if type(activation) is GELUTanh and isinstance(act := activation.act, partial):
        return "gelu_tanh" if (act.func, act.keywords) == (nn.functional.gelu, {"approximate": "tanh"}) else None
    return None


def modules_with_own_rotary(parts: Candidates) -> list[ModuleType]:
    """Where the function is still the model's, and no kernel of Liger's or from the Hub."""
    if any("forward" in vars(function) for function in parts.hub_functions):
        return []
    return [each for each in parts.rotary_modules if getattr(vars(each)[ROTARY], "__module__", None) == each.__name__]


@cache
def rotary_form(
    function: Callable[..., Any], size: int, angles: int, dtypes: tuple[torch.dtype, ...]
) -> RotaryForm | None:
    """For heads of `size`, cos and sin that are `angles` wide, and the dtypes of the query, the key, cos and sin."""
    shapes = [(1, 4, 3, size), (1, 2, 3, size), (1, 3, angles), (1, 3, angles)]
    query, key, cos, sin = (each.to(dtype) for each, dtype in zip(samples(shapes), dtypes, strict=True))
    for width, keeps_dtype in product((angles, 2 * angles), (False, True)):
        if width % 2 == 0 and width <= size:
            form = RotaryForm(width, keeps_dtype)
            if _returns([_rotated(each, cos, sin, form) for each in (query, key)], function, query, key, cos, sin):
                return form
    return None


def samples(shapes: list[tuple[int, ...]]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, form: RotaryForm) -> Tensor:
    half = form.width // 2
    first, second = states[..., :half], states[..., half : form.width]
    halves = [first * cos[..., :half] - second * sin[..., :half], second * cos[..., -half:] + first * sin[..., -half:]]
    out = states.to(halves[0].dtype, copy=True)
    out[..., :half], out[..., half : form.width] = halves
    return out.to(states.dtype) if form.keeps_dtype else out


def _epsilon_name(module: nn.Module) -> str | None:
    return next((name for name in _EPSILONS if isinstance(vars(module).get(name), float)), None)


@cache
def _probe_norm(owner: type, forward: Callable[..., Any], epsilon: str) -> NormForm | None:
    """`forward` may call its class's methods, and must read nothing but the weight and the epsilon."""
    norm = SimpleNamespace(**{epsilon: 0.3})
    for base in reversed(owner.__mro__[: owner.__mro__.index(nn.Module)]):
        methods = {name: each for name, each in vars(base).items() if isinstance(each, FunctionType)}
        vars(norm).update({name: MethodType(each, norm) for name, each in methods.items()})
    states, weight = samples([(2, 4, 64), (64,)])

    def computes(form: NormForm, state_dtype: torch.dtype, weight_dtype: torch.dtype) -> bool:
        norm.weight, sample = weight.to(weight_dtype), states.to(state_dtype)
        unit = nn.functional.rms_norm(sample.float(), weight.shape, eps=0.3)
        gain = 1 + norm.weight.float() if form.adds_one else norm.weight
        expected = (gain * unit).to(state_dtype) if form.rounds_last else gain * unit.to(state_dtype)
        return _returns(expected, forward, norm, sample)

    forms = (NormForm(epsilon, False, False), NormForm(epsilon, False, True), NormForm(epsilon, True, True))
    dtypes = list(product((torch.bfloat16, torch.float32), repeat=2))
    return next((form for form in forms if all(computes(form, *pair) for pair in dtypes)), None)


class _Formula(str):
    """Goes through an MLP in place of a tensor. Unlike a sample, it can't miss a clamp at some large value."""

    def __mul__(self, other: Any) -> "_Formula":
        return _Formula(f"{self}*{other}")


@cache
def _gates(forward: Callable[..., Any]) -> bool:
    mlp = SimpleNamespace(**{name: lambda x, name=name: _Formula(f"{name}({x})") for name in (*PROJECTIONS, "act_fn")})
    try:
        return forward(mlp, _Formula("x")) == "down_proj(act_fn(gate_proj(x))*up_proj(x))"
    except Exception:
        return False


def _returns(expected: Any, function: Callable[..., Any], *args: Any) -> bool:
    try:
        torch.testing.assert_close(function(*args), expected, rtol=1e-6, atol=0)
    except Exception:
        return False
    return True
