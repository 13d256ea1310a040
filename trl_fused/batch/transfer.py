"""Moves inputs to a device without making the host wait."""

from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor


def to_device(value: Any, device: torch.device | str) -> Any:
    """`value` with every tensor in it on `device`. Looks into dataclasses, dicts, lists and tuples."""
    if isinstance(value, Tensor):
        if value.device.type == "cpu" and torch.device(device).type == "cuda":
            return value.contiguous().pin_memory().to(device, non_blocking=True)
        return value.to(device)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **to_device(vars(value), device))
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(to_device(item, device) for item in value)
    return value
