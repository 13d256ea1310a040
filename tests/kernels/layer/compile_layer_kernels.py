"""Compiles what the layer's functions would launch, for an H100 that need not be present.

Prints as JSON how many variants each kernel has after the first token count, and after the last.
"""

import json
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from trl_fused.kernels.layer import functions
from trl_fused.kernels.layer.adapted import AdaptedGating

variants = defaultdict(dict)


def compile_only(kernel, programs, *args, **settings):
    compiled = kernel.warmup(*args, grid=(programs,), enable_fp_fusion=False, **settings)
    variants[kernel.fn.__name__][compiled.hash] = compiled


def call_every_branch(tokens):
    def leaf(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    cos, wide = torch.zeros(1, tokens, 64, dtype=torch.bfloat16), torch.zeros(tokens, 312, dtype=torch.bfloat16)
    settings = functions.NormSettings(1e-6, half=torch.bfloat16)
    outputs = [
        functions.RMSNorm.apply(leaf(896), leaf(tokens, 896), settings),
        functions.RMSNorm.apply(torch.zeros(128), leaf(tokens, 128), functions.NormSettings(1e-6, True, True)),
        *functions.ResidualNorm.apply(leaf(896), leaf(tokens, 896, dtype=torch.float32), leaf(tokens, 896), settings),
        functions.Add.apply(leaf(tokens, 896, dtype=torch.float32), leaf(tokens, 896)),
        functions.Rotate.apply(leaf(1, tokens, 14, 64).transpose(1, 2), cos, cos, 64, torch.bfloat16),
        functions.Rotate.apply(leaf(1, 3, tokens, 136), cos.float(), cos.float(), 128, torch.bfloat16),
        functions.Gate.apply(leaf(tokens, 4864), leaf(tokens, 4864), "silu"),
    ]
    torch.autograd.backward(outputs, [torch.zeros_like(out) for out in outputs])
    gating = functions.TritonGating("gelu_tanh")
    gating.backward(wide, wide, wide, wide, gating.forward(wide, wide))
    reduced, factor = wide[:, :16].contiguous(), torch.zeros(312, 16, dtype=torch.bfloat16)
    adapted = AdaptedGating("silu", wide, wide, reduced, reduced, factor, factor)
    adapted.backward(adapted.forward(), reduced, factor.t())
    return {name: len(compiled) for name, compiled in variants.items()}


if __name__ == "__main__":
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    functions.launch = compile_only
    counts = [call_every_branch(tokens) for tokens in (37, 1, 16, 128, 1001)]
    print(json.dumps([counts[0], counts[-1]]))
