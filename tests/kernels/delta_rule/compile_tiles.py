"""Compiles the delta rule's kernels for a GPU that need not be present, and prints their shared memory as JSON."""

import json
import sys

import torch
from offline import Offline

from trl_fused.kernels.delta_rule import build_layout, kernels, triton_backend
from trl_fused.kernels.delta_rule.types import Inputs


def build(architecture):
    built, names = [], ("prepare", "scan", "scan_back", "chunk_grads")
    originals = {name: getattr(kernels, name) for name in names}
    vars(kernels).update({name: Offline(kernel, architecture, built) for name, kernel in originals.items()})
    heads, gates = torch.zeros(8, 16, 128, dtype=torch.bfloat16), torch.zeros(8, 16)
    given = Inputs(heads, heads, heads, gates, gates), build_layout([(0, 8, [])], 8), True
    triton_backend.backward(*given, triton_backend.forward(*given))
    vars(kernels).update(originals)
    return built


if __name__ == "__main__":
    built = build(int(sys.argv[1]))
    print(json.dumps({f"{index} {kernel.name}": kernel.metadata.shared for index, kernel in enumerate(built)}))
