"""Compiles Triton kernels for a GPU that need not be present."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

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
