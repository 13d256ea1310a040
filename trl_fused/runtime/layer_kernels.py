"""Puts kernels in place of an uncompiled layer's norms, rotary embedding and SwiGLU, for one call of the layer.

Whatever a kernel doesn't fit goes to the model's own code.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.compat.devices import FLOATS, runs_triton
from trl_fused.compat.patching import replaced
from trl_fused.model import layer_parts

_WIDEST_NORM = 16_384  # one program holds a whole row


@contextmanager
def layer_kernels(parts: layer_parts.Candidates) -> Iterator[None]:
    with ExitStack() as stack:
        for norm in filter(layer_parts.is_rms_norm, parts.norms):
            stack.enter_context(replaced(norm, "forward", partial(_normalize, norm)))
        for mlp in filter(layer_parts.is_swiglu, parts.mlps):
            stack.enter_context(replaced(mlp, "forward", partial(_gate, mlp)))
        for home in layer_parts.homes_of_own_rotary(parts):
            stack.enter_context(replaced(home, layer_parts.ROTARY, partial(_rotate, vars(home)[layer_parts.ROTARY])))
        yield


def _normalize(norm: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 1 and not kwargs and _fit(states := args[0], weight := norm.weight):
        dense = states.is_contiguous() and weight.is_contiguous()
        if dense and weight.shape == states.shape[-1:] and len(weight) <= _WIDEST_NORM:
            return _functions().RMSNorm.apply(states, weight, norm.variance_epsilon)
    return type(norm).forward(norm, *args, **kwargs)


def _gate(mlp: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs:
        return type(mlp).forward(mlp, *args, **kwargs)
    gate, up = mlp.gate_proj(*args), mlp.up_proj(*args)
    if _fit(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype):
        product = _functions().SwiGLU.apply(gate.contiguous(), up.contiguous())
    else:
        product = mlp.act_fn(gate) * up
    del gate, up  # as the model's own code lets go of them before the last projection
    return mlp.down_proj(product)


def _rotate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and _fit(*args):
        query, key, cos, sin = args
        whole = all(part.ndim == 4 and (len(part), *part.shape[2:]) == cos.shape for part in (query, key))
        plain = (cos.shape, cos.dtype) == (sin.shape, sin.dtype) and not (cos.requires_grad or sin.requires_grad)
        dtypes = tuple(part.dtype for part in args)
        if whole and plain and len(cos) == 1 and layer_parts.rotates_halves(own, cos.shape[2], dtypes):
            return tuple(_functions().Rotate.apply(part, cos, sin) for part in (query, key))
    return own(*args, **kwargs)


def _fit(*tensors: Any) -> bool:
    # A layer that its user compiled fuses these itself.
    return not torch.compiler.is_compiling() and all(
        type(each) in (Tensor, nn.Parameter)
        and each.dtype in FLOATS
        and each.numel() > 0
        and each.device == tensors[0].device
        and runs_triton(each.device)
        for each in tensors
    )


@cache
def _functions() -> ModuleType:
    from trl_fused.kernels.layer import functions

    return functions
