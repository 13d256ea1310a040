"""The private names of torch's compiler. It is imported on first use, which takes seconds."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["can_recompute", "errors", "mark_dynamic", "settings_for_layers", "tree_leaves", "tree_map"]

_SIDE_EFFECTS = "skip_fwd_side_effects_in_bwd_under_checkpoint"  # torch 2.8 lacks it


def errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def can_recompute() -> bool:
    """Whether compiled code may checkpoint a layer. transformers sets context variables in it, and resets them."""
    return hasattr(torch._dynamo.config, _SIDE_EFFECTS)


def settings_for_layers() -> AbstractContextManager[Any]:
    settings = dict(
        recompile_limit=64,
        skip_nnmodule_hook_guards=False,  # or a hook that is added later would never run
        optimize_ddp=False,  # it would cut one layer's graph at DDP's bucket edges
    )
    return torch._dynamo.config.patch(settings | ({_SIDE_EFFECTS: True} if can_recompute() else {}))
