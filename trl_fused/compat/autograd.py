"""What autograd's engine keeps private."""

import torch

from trl_fused.compat.rehearsal import is_rehearsal


def fills_every_gradient() -> bool:
    """Of the backward pass that is running. `torch.autograd.grad` and `backward(inputs=...)` run only a part of it."""
    return torch.autograd._is_checkpoint_valid() or is_rehearsal()
