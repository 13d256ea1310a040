"""Clips gradients as AdamW reads them, which spares a pass over all of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trl_fused.compat.modules import home_of, step_hooks
from trl_fused.engine.precision import SmallUpdates, is_plain_adamw


def can_clip_in_update(optimizer: Any, weights: Iterable[Tensor]) -> bool:
    """Only `weights` are clipped, and a hook would see that they aren't yet. A schedule wraps `step` too."""
    if not is_plain_adamw(optimizer):
        return False
    stepped = (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
    homes = map(home_of, (*step_hooks(optimizer), optimizer.step))
    return set(weights).issuperset(stepped) and all(home.startswith(("trl_fused.", "torch.optim.")) for home in homes)


def clip_in_update(optimizer: Any, updates: Iterable[SmallUpdates], weights: Iterable[Tensor], limit: float) -> Tensor:
    """Returns the gradients' norm. They are on one device, and the optimizer's step must come next."""
    grads = {each: each.grad for each in weights if each.grad is not None}
    norm = torch.nn.utils.get_total_norm(list(grads.values()))
    factor = (limit / (norm + 1e-6)).clamp(max=1)  # as in `clip_grad_norm_`
    for each in updates:
        each.clip_factor = factor
        for weight in each.weights():
            grads.pop(weight, None)
    # On Apple's GPUs, some releases of the fused AdamW ignore the scale.
    if grads and norm.device.type in ("cuda", "cpu") and all(group["fused"] for group in optimizer.param_groups):
        if forget_scale not in step_hooks(optimizer):
            optimizer.register_step_post_hook(forget_scale)
        optimizer.grad_scale = factor.float().reciprocal()  # as a loss scaler would set it
    elif grads:
        torch._foreach_mul_(list(grads.values()), factor)
    return norm


def forget_scale(optimizer: Any, *_: Any) -> None:
    if hasattr(optimizer, "grad_scale"):
        optimizer.grad_scale = None
