"""Logged means, kept as sums and counts on the device and read once for each log."""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import TrainerCallback

from trl_fused.batch import to_device


def sum_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class Means:
    """Every process must add the same names in the same order, with no values where it has none."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._totals: dict[str, tuple[Tensor, Tensor | int]] = {}

    def add(self, name: str, values: Tensor, where: Tensor | None = None, count: int | None = None) -> None:
        """Counts each of the values, or those `where` the mask is set, or takes them as sums of `count` items."""
        values = values.detach() if where is None else torch.where(where, values.detach(), 0)
        total = values.sum(dtype=sum_dtype(values.device))
        items = count if count is not None else values.numel() if where is None else where.sum()
        before = self._totals.get(name)
        self._totals[name] = (total, items) if before is None else (before[0] + total, before[1] + items)

    def pop(self) -> dict[str, float]:
        """The means over all processes since the last call. A name with nothing counted is left out."""
        totals, self._totals = self._totals, {}
        if not totals:
            return {}
        device = self._accelerator.device
        parts = [
            to_device(torch.as_tensor(part), device).to(sum_dtype(device)) for pair in totals.values() for part in pair
        ]
        pairs = self._accelerator.reduce(torch.stack(parts), "sum").view(-1, 2).tolist()
        return {name: total / count for name, (total, count) in zip(totals, pairs, strict=True) if count}


class NanFilter(TrainerCallback):
    """Stands in for `logging_nan_inf_filter`, whose own test makes the host wait for every micro-step's loss."""

    def __init__(self) -> None:
        self._standing_in = False

    def apply(self, trainer: Any, loss: Tensor) -> Tensor:
        """Replaces a loss that isn't finite by the mean since the last log, and disarms the loop's test for it."""
        if not trainer.args.logging_nan_inf_filter:
            return loss
        trainer.args.logging_nan_inf_filter, self._standing_in = False, True
        steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
        return torch.where(loss.isfinite(), loss, trainer._tr_loss / steps)

    def on_substep_end(self, args: Any, *_: Any, **__: Any) -> None:
        if self._standing_in:
            args.logging_nan_inf_filter, self._standing_in = True, False

    on_pre_optimizer_step = on_substep_end
