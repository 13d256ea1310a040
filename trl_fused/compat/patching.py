"""Changes to one object that last for one block, so that a model bears no trace of us between calls."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = before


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
        for module, mode in before.items():
            module.training = mode


@contextmanager
def without_gradients() -> Iterator[None]:
    """Also drops the casts that an enclosing autocast caches meanwhile, through which no gradient would flow."""
    with torch.no_grad():
        yield
    torch.clear_autocast_cache()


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
