"""The private state of accelerate and of transformers' training loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def holding_back_the_update(accelerator: Any) -> Iterator[None]:
    """Under DeepSpeed, accelerate steps the optimizer after any backward pass in the step's last micro-step."""
    before = accelerator.sync_gradients
    accelerator.gradient_state._set_sync_gradients(False)
    try:
        yield
    finally:
        accelerator.gradient_state._set_sync_gradients(before)


def mean_loss_since_the_last_log(trainer: Any) -> Tensor:
    return trainer._tr_loss / (1 + trainer.state.global_step - trainer._globalstep_last_logged)
