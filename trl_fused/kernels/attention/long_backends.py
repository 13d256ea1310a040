"""Chooses the dense back end for long segments, and trusts it only once it has agreed with the Triton kernels."""

import warnings
from functools import cache

import torch

from trl_fused.compat.attention_ops import DenseAttention, installed_backends
from trl_fused.compat.devices import runs_triton
from trl_fused.kernels.attention import rectangles
from trl_fused.kernels.attention.tables import visibility_with
from trl_fused.kernels.attention.types import BLOCK, Problem, Rectangle

_TOLERANCE = 4  # in units of the dtype's epsilon, relative to the norm
_refused: set[tuple[torch.device, str]] = set()


def long_backend_name(device: torch.device) -> str | None:
    """The first choice for long segments in half precision, of those that haven't failed a self-test on this device."""
    names = (backend.name for backend in _candidates(device))
    return next((name for name in names if (device, name) not in _refused), None)


def long_backend_for(problem: Problem) -> DenseAttention | None:
    query, value = problem.query, problem.value
    if not problem.visibility.long or problem.softcap is not None:
        return None
    for backend in _candidates(query.device):
        takes = backend.takes(query.dtype, query.shape[2], value.shape[2])
        if takes and _verified(backend, query.device, query.dtype, *query.shape[1:], *value.shape[1:]):
            return backend
    return None


def _candidates(device: torch.device) -> list[DenseAttention]:
    # Their backward passes add with atomics.
    if not runs_triton(device) or torch.are_deterministic_algorithms_enabled():
        return []
    return [backend for backend in installed_backends(device) if backend.is_enabled()]


@cache
def _verified(backend: DenseAttention, device: torch.device, dtype: torch.dtype, *head_shape: int) -> bool:
    try:
        _compare(backend, device, dtype, *head_shape)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _refused.add((device, backend.name))
        warnings.warn(f"{backend.name} failed its self-test, so long segments run without it: {error}", stacklevel=2)
        return False
    return True


def _compare(
    backend: DenseAttention,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    size: int,
    key_heads: int,
    value_size: int,
) -> None:
    """On one causal sequence, with rectangles of sizes that real rows use too."""
    from trl_fused.kernels.attention import merging, triton_backend

    side = rectangles.GRANULE
    tokens = 2 * side + BLOCK
    generator = torch.Generator(device).manual_seed(0)
    query, key, value, grad = (
        torch.randn(tokens, *shape, generator=generator, device=device, dtype=dtype)
        for shape in [(heads, size), (key_heads, size), (key_heads, value_size), (heads, value_size)]
    )
    positions = torch.arange(tokens, device=device)
    strip = [Rectangle(tokens - side, tokens, start, start + side) for start in (tokens - side, 0)]
    seen = visibility_with(torch.full_like(positions, tokens), positions, None, strip)
    # Not the default scale, which a back end that ignores it would get right.
    problem = Problem(query, key, value, None, seen, 1.5 * size**-0.5, None)

    out, lse = triton_backend.forward(problem)
    expected = (out, lse, *triton_backend.backward(problem, out, lse, grad)[:3])
    found = (*merging.forward(problem, backend), *merging.backward(problem, backend, out, lse, grad)[:3])
    names = ("output", "log-sum-exp", "query gradient", "key gradient", "value gradient")
    for name, ours, theirs in zip(names, expected, found, strict=True):
        # In two halves, as the larger results of early tokens would hide an error in the late ones.
        halves = zip(ours.float().chunk(2), theirs.float().chunk(2), strict=False)
        error = torch.stack([(right - given).norm() / right.norm() for right, given in halves]).max().item()
        if not error <= _TOLERANCE * torch.finfo(dtype).eps:
            raise ArithmeticError(f"its {name} is off by {error:.2g} of the norm")
