"""Stands in for `logging_nan_inf_filter`, whose own test makes the host wait for every micro-step's loss."""

from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from trl_fused.compat.engines import mean_loss_since_the_last_log


class NanFilter(TrainerCallback):
    def __init__(self) -> None:
        self._standing_in = False

    def apply(self, trainer: Any, loss: Tensor) -> Tensor:
        """Replaces a loss that isn't finite by the mean since the last log, and disarms the loop's test for it."""
        if not trainer.args.logging_nan_inf_filter:
            return loss
        trainer.args.logging_nan_inf_filter, self._standing_in = False, True
        return torch.where(loss.isfinite(), loss, mean_loss_since_the_last_log(trainer))

    def on_substep_end(self, args: Any, *_: Any, **__: Any) -> None:
        if self._standing_in:
            args.logging_nan_inf_filter, self._standing_in = True, False

    on_pre_optimizer_step = on_substep_end
