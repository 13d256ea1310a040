"""Compiles attention's kernels for GPUs that need not be present, and prints each one's shared memory as JSON."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trl_fused.kernels.attention import kernels, triton_backend, visibility
from trl_fused.kernels.attention.tiles import choose_tiling
from trl_fused.kernels.attention.types import Problem

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int16: "*i16"}
TYPES |= {int: "i32", float: "fp32"}


class Offline:
    """Takes a kernel's place, and compiles it for the arguments of a launch."""

    def __init__(self, kernel, architecture, built):
        self.kernel, self.target, self.built = kernel, GPUTarget("cuda", architecture, 32), built

    def __getitem__(self, grid):
        return self.build

    def build(self, *arguments, **options):
        given = dict(zip(self.kernel.arg_names, arguments, strict=False))
        signature, constants, aligned = {}, {}, {}
        for index, parameter in enumerate(self.kernel.params):
            name = parameter.name
            value = given[name] if name in given else options.pop(name)
            if parameter.is_constexpr or value is None:
                signature[name], constants[name] = "constexpr", value
            else:
                signature[name] = TYPES[getattr(value, "dtype", type(value))]
            if torch.is_tensor(value):
                aligned[index,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, aligned)
        self.built.append(triton.compile(source, target=self.target, options=options))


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
