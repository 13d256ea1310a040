"""The functions that transformers' recurrent and convolutional mixers look up in their modeling file."""

import inspect
import sys
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import nn

from trl_fused.compat.patching import Patch

CONVOLUTION, DELTA_RULE, MASK = "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "create_recurrent_attention_mask"


def defining(name: str, mixers: Iterable[nn.Module]) -> list[ModuleType]:
    """Those of the mixers' Python modules that have a function of this name."""
    modules = {sys.modules[type(mixer).forward.__module__] for mixer in mixers}
    return [module for module in modules if name in vars(module)]


def without_masks(mixers: Iterable[nn.Module]) -> list[Patch]:
    """A tree has no padding to mask, and transformers would wait for the device to find that out."""
    return [(module, MASK, _no_mask) for module in defining(MASK, mixers)]


def without_broken_fla(mixers: Iterable[nn.Module], device: torch.device) -> list[Patch]:
    """Where `fla` has no backward pass, transformers' own delta rule in its place."""
    modules = defining(DELTA_RULE, mixers)
    if not modules or find_spec("fla") is None or fla_trains(device):
        return []
    return [(module, DELTA_RULE, inspect.unwrap(vars(module)[DELTA_RULE])) for module in modules]


@cache
def fla_trains(device: torch.device) -> bool:
    """Whether `flash-linear-attention` is installed and runs backward, which it refuses on some GPUs and Tritons."""
    if device.type != "cuda" or find_spec("fla") is None:
        return False
    states = torch.full((1, 64, 1, 128), 0.05, dtype=torch.bfloat16, device=device, requires_grad=True)
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        with torch.enable_grad():
            out, _ = chunk_gated_delta_rule(states, states, states, g=-states[..., 0].float(), beta=states[..., 0])
            out.sum().backward()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    return True


def _no_mask(*args: object, **kwargs: object) -> None:
    return None
