"""Changes to an object that last for one block, so that a model bears no trace of us between calls."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Patch = tuple[object, str, object]  # owner, name, replacement
_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Raises AttributeError for a name that isn't there: after a rename, a patch would silently do nothing."""
    undo = []
    try:
        for owner, name, value in patches:
            attributes = vars(owner)
            before = attributes.get(name, _ABSENT)
            if before is _ABSENT and not hasattr(owner, name):
                raise AttributeError(f"trl_fused must replace {name!r} of {owner!r:.80}, which has no such attribute.")
            undo.append((attributes, name, before))
            attributes[name] = value
        yield
    finally:
        for attributes, name, before in reversed(undo):
            if before is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = before


def replaced(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    return patched([(owner, name, value)])


def forward_name(module: nn.Module) -> str:
    """accelerate's `device_map` wraps `forward` to move tensors, and that wrapper must stay outermost."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return replaced(module, forward_name(module), forward)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    before = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        # Parents first, and through `train`, in which a model with kernels from the Hub switches them too.
        for module, mode in before.items():
            if module.training != mode:
                module.train(mode)


@contextmanager
def without_gradients() -> Iterator[None]:
    """Also drops the casts that an enclosing autocast caches meanwhile, through which no gradient would flow."""
    with torch.no_grad():
        yield
    torch.clear_autocast_cache()


@contextmanager
def hidden_gradients(weights: Iterable[Tensor]) -> Iterator[None]:
    """So that an optimizer or a loss scaler passes over these weights."""
    grads = [(each, each.grad) for each in weights]
    for weight, _ in grads:
        weight.grad = None
    try:
        yield
    finally:
        for weight, grad in grads:
            weight.grad = grad


@contextmanager
def sync_mode(mode: str) -> Iterator[None]:
    """What happens when the host waits for a CUDA device: "warn" or "error"."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For work that makes many objects. Each full collection walks through all of torch and transformers."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def keep_last(optimizer: Any, hook_id: int) -> None:
    """That hook stays the last before the optimizer's step, also when others are registered later."""
    register = optimizer.register_step_pre_hook

    def register_before(hook: Callable[..., Any]) -> Any:
        handle = register(hook)
        optimizer._optimizer_step_pre_hooks.move_to_end(hook_id)
        return handle

    optimizer.register_step_pre_hook = register_before
