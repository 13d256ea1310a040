"""Compiles attention's kernels for GPUs that need not be present, and prints each one's shared memory as JSON."""

import json
import sys

import torch
from offline import Offline

from trl_fused.kernels.attention import kernels, triton_backend, visibility
from trl_fused.kernels.attention.tiles import choose_tiling
from trl_fused.kernels.attention.types import Problem


def build(architecture, dtype, size, window=100, softcap=30.0):
    """By default with a window, a cap and sinks, which need the most memory."""
    built, originals = (
        [],
        {name: getattr(kernels, name) for name in ("forward", "query_grad", "key_grad", "sum_splits")},
    )
    vars(kernels).update({name: Offline(kernel, architecture, built) for name, kernel in originals.items()})
    triton_backend._tiling_on = lambda device, *shape: choose_tiling(divmod(architecture, 10), *shape)
    query, key = torch.zeros(8, 4, size, dtype=dtype), torch.zeros(8, 2, size, dtype=dtype)
    seen = visibility(torch.full([8], 8), torch.arange(8), window)
    problem = Problem(query, key, key, torch.zeros(4), seen, 1.0, softcap)
    triton_backend.backward(problem, *triton_backend.forward(problem), query)
    vars(kernels).update(originals)
    return built


if __name__ == "__main__":
    built = build(int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3]))
    print(json.dumps({kernel.name: kernel.metadata.shared for kernel in built}))
