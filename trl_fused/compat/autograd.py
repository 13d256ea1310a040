"""What autograd's engine keeps private."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, _engine_run_backward

from trl_fused.compat.patching import replaced
from trl_fused.compat.rehearsal import is_rehearsal

End = Tensor | GradientEdge  # of a backward pass


def fills_every_gradient() -> bool:
    """Of the backward pass that is running. `torch.autograd.grad` and `backward(inputs=...)` run only a part of it."""
    return torch.autograd._is_checkpoint_valid() or is_rehearsal()


def watching_partial_passes(watch: Callable[[Sequence[End], set[Tensor]], None]) -> AbstractContextManager[None]:
    """Before such a part runs, `watch` gets its outputs and the leaves that it asks for. An inner block has the say."""

    def run(
        outputs: Sequence[End], grads: Any, retain: bool, create: bool, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        tensors = (each if isinstance(each, Tensor) else getattr(each.node, "variable", None) for each in inputs)
        if leaves := {each for each in tensors if each is not None and each.is_leaf}:
            watch(outputs, leaves)
        return _engine_run_backward(outputs, grads, retain, create, inputs, *args, **kwargs)

    return replaced(torch.autograd, "_engine_run_backward", run)


def comes_from(function: type[torch.autograd.Function], outputs: Sequence[End]) -> bool:
    seen: set[Any] = {each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs} - {None}
    waiting = list(seen)
    while waiting:
        if isinstance(node := waiting.pop(), function._backward_cls):
            return True
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        waiting += earlier
    return False
