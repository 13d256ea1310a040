"""Finds out whether an MLP or a norm treats each token alone, so that it can run on a few tokens at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.compat.linears import children_of, is_adapter, kind_of, shallow_copy
from trl_fused.model.layer_parts import samples


def is_tokenwise(module: nn.Module, width: int) -> bool:
    """Runs the module's code on the CPU, on states [1, T, width], with cheap substitutes for its weights.

    Its children must be linear layers or have no parameters, which rules out experts, convolutions and whole layers.
    """
    children = {name: _substitute(child) for name, child in children_of(module).items()}
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters(recurse=False)}
    if None in children.values() or any(len(shape) > 1 for shape in shapes.values()):
        return False
    states, *parameters = samples([(1, 7, width), *shapes.values()])
    copy = shallow_copy(module, children, dict(zip(shapes, parameters, strict=True)))
    forward = partial(type(module).forward, copy)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
            tiled = torch.cat([forward(tile.clone()) for tile in states.split([1, 2, 4], 1)], 1)
            torch.testing.assert_close(forward(states), tiled, rtol=1e-5, atol=1e-6)
    except Exception:
        return False
    return True


def _substitute(child: Any) -> Callable[[Tensor], Tensor] | None:
    if isinstance(child, nn.Dropout):
        return nn.Identity()
    if child is not None and kind_of(child) and (not is_adapter(child) or kind_of(child.base_layer)):
        return partial(_resize, child.in_features, child.out_features)
    stateless = child is not None and not children_of(child) and not child.state_dict()
    return partial(type(child).forward, child) if stateless else None


def _resize(inputs: int, outputs: int, states: Tensor) -> Tensor:
    return states[..., torch.arange(outputs, device="cpu") % inputs]
