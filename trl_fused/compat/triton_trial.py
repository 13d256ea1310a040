"""The smallest kernel, to learn whether Triton works here. Importing this needs Triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def _mark(out: tl.tensor) -> None:
    tl.store(out, 1.0)


def launch(device: torch.device) -> None:
    with torch.cuda.device(device):
        _mark[(1,)](torch.empty(1, device=device))
