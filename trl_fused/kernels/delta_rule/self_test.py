"""Trusts the kernels only once they have agreed with their twin.

Triton 3.4 to 3.7 is known to compile backward kernels of this kind wrongly for Hopper. The test runs the very kernels
that a model's heads get: no size of a row is compiled into them.
"""

import warnings
from functools import cache

import torch
import torch.nn.functional as F

from trl_fused.kernels.delta_rule import torch_backend
from trl_fused.kernels.delta_rule.layout import build_layout
from trl_fused.kernels.delta_rule.types import Inputs

_TOLERANCE = 3  # in units of the dtype's epsilon, relative to the norm
_SEGMENTS = [(0, 150, []), (150, 170, [(0, 20)])]  # a run of three chunks, and a fork
_TOKENS = 172


@cache
def passes(device: torch.device, dtype: torch.dtype, head_shape: tuple[int, ...], normalize: bool) -> bool:
    """`head_shape` is key heads, D, heads and Dv. Warns if not."""
    try:
        for name, error in errors(device, dtype, head_shape, normalize).items():
            if not error <= _TOLERANCE * torch.finfo(dtype).eps:
                raise ArithmeticError(f"the {name} is off by {error:.2g} of its norm")
    except torch.OutOfMemoryError:
        raise
    except Exception as fault:
        message = f"The delta rule's kernels failed their self-test, so PyTorch's slower operations run: {fault}"
        warnings.warn(message, stacklevel=2)
        return False
    return True


def errors(device: torch.device, dtype: torch.dtype, head_shape: tuple[int, ...], normalize: bool) -> dict[str, float]:
    """Of the output and of each gradient, against the twin in float64."""
    from trl_fused.kernels.delta_rule import triton_backend

    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(_TOKENS, *shape, generator=generator, device=device, dtype=torch.float32)

    query, key = (draw(*head_shape[:2]) for _ in range(2))
    if not normalize:
        key = F.normalize(key, dim=2)  # or the state would grow without bound
    value, grad = (draw(*head_shape[2:]).to(dtype) for _ in range(2))
    # A slow decay, so that the state of one chunk matters to the next.
    log_decay, beta = -0.02 * draw(head_shape[2]).abs(), draw(head_shape[2]).sigmoid()
    inputs = Inputs(query.to(dtype), key.to(dtype), value, log_decay, beta)
    wide = Inputs(*(part.double() for part in inputs))
    given = build_layout(_SEGMENTS, _TOKENS).to(device), normalize

    found = triton_backend.forward(inputs, *given), *triton_backend.backward(inputs, *given, grad)
    expected = torch_backend.forward(wide, *given), *torch_backend.backward(wide, *given, grad.double())
    names = ["output", *(f"gradient of {name}" for name in Inputs._fields)]
    return {
        name: ((ours - exact).norm() / exact.norm()).item()
        for name, ours, exact in zip(names, found, expected, strict=True)
    }
