"""Recognises a layer that does nothing with its hidden states but normalize them and add to them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from trl_fused.compat.linears import children_of, shallow_copy
from trl_fused.compat.modules import home_of
from trl_fused.model.layer_parts import PROJECTIONS, Candidates

# In transformers, attention and MLPs with no other weights read their input through these alone.
_PLAIN_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_up_proj", *PROJECTIONS}
_LIBRARIES = ("transformers.", "torch.nn.")


class ResidualForm(NamedTuple):
    norms: list[nn.Module]  # the parts that read the hidden states; none if anything else is done with those
    only_projects: bool  # whether what they give goes nowhere but into linear layers


class _Branch:
    """What any part of the layer gives, alone or as the first of two."""

    def __iter__(self) -> Iterator["_Branch"]:
        return iter((self, self))

    def __mul__(self, factor: float) -> "_Branch":
        return self


class _States:
    def __add__(self, branch: object) -> "_States":
        return _States() if isinstance(branch, _Branch) else NotImplemented

    __radd__ = __add__


def residual_form(layer: nn.Module, parts: Candidates, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ResidualForm:
    """For a call whose hidden states come before `args`. Found once for each mode of the layer."""
    key = (type(layer).forward, layer.training)
    if key not in parts.residual_forms:
        readers = _readers(layer, args, kwargs)
        norms = readers if set(readers).issubset(parts.norms) else []
        parts.residual_forms[key] = ResidualForm(norms, bool(norms) and _only_projects(layer, parts))
    return parts.residual_forms[key]


def _readers(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[nn.Module]:
    # Other code may do what a trial doesn't show, such as keeping the states.
    if not home_of(type(layer).forward).startswith("transformers.models."):
        return []
    readers: list[nn.Module] = []

    def call(part: nn.Module, /, *inputs: Any, **named: Any) -> _Branch:
        given = (*inputs, *named.values())
        if any(isinstance(each, _States) for each in given):
            if named or len(inputs) > 1:
                raise TypeError("A norm takes one input.")
            readers.append(part)
        return _Branch()

    parts = {name: None if part is None else partial(call, part) for name, part in children_of(layer).items()}
    try:
        output = type(layer).forward(shallow_copy(layer, parts, {}), _States(), *args, **kwargs)
    except Exception:
        return []
    return readers if isinstance(output, _States) else []


def _only_projects(layer: nn.Module, parts: Candidates) -> bool:
    linears, known = {*parts.linears, *parts.adapters}, {*parts.norms}
    for name, module in layer.named_modules():
        if module in linears and name.rpartition(".")[2] in _PLAIN_PROJECTIONS:
            known.update(module.modules())
        elif module not in known and (module._parameters or not home_of(type(module).forward).startswith(_LIBRARIES)):
            return False
    return True
