"""One process, and the questions that every strategy answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from trl_fused.batch import Examples, PassSizes
from trl_fused.compat.modules import local_part

# For each trained weight: two moments in float32, or in 6 bytes with a half-precision weight's low bits.
STATE_BYTES = 8


class Pending(NamedTuple):
    """What a run has yet to allocate."""

    gradients: bool
    optimizer_state: bool
    accumulates: bool  # a step has several batches


@dataclass(frozen=True)
class Single:
    """Every process must make the same calls. A trainer's `accelerator` runs the backward passes."""

    accelerator: Any = field(default=None, compare=False)

    weights_stay: ClassVar[bool] = True  # whole and in place, so that graphs may run and the check may swap them
    in_lockstep: ClassVar[bool] = False  # every process must call the same modules, so none can do a step again
    is_alone: ClassVar[bool] = True

    def gather(self, item: Any) -> list[Any]:
        """Every process's."""
        return [item]

    def first(self, finding: Any) -> Any:
        """The first of all processes' findings that is true, or None."""
        return next(filter(None, self.gather(finding)), None)

    def borrow(self, lend: Callable[[], Any] | None) -> Any:
        """Where `lend` is None, what that of the first process with one gives. Otherwise None."""
        return None

    def dealt(self, batches: Sequence[Examples], sizes: PassSizes) -> Sequence[Examples]:
        """This process's share of all processes' examples, such that each has about as many tokens."""
        return batches

    def keep_pace(self, number: int) -> int:
        """What this process must do of something of which it needs `number`: passes, or recomputed layers."""
        return number

    def pending_bytes(self, model: nn.Module, pending: Pending) -> Counter[torch.device]:
        """For each device that holds a part of the model."""
        sizes: Counter[torch.device] = Counter()
        for parameter in model.parameters():
            part, lacks = local_part(parameter), pending.gradients and parameter.grad is None
            each = lacks * part.itemsize + pending.optimizer_state * STATE_BYTES
            sizes[part.device] += parameter.requires_grad * each * part.numel()
        return sizes

    def own_weight(self, tensor: Tensor) -> Tensor:
        """What the model holds in the place of this one, between steps."""
        return tensor

    def usable_bytes(self, free: float) -> float:
        """The rest is for fragmentation."""
        return 0.9 * free

    def called(self, model: nn.Module) -> nn.Module:
        """What a pass calls, given the model as the loop has it."""
        return model

    @contextmanager
    def reducing_once(self, model: nn.Module) -> Iterator[None]:
        """Encloses passes, after which the gradients are those of all processes."""
        yield

    def before_pass(self, model: nn.Module, last: bool, accumulates: bool) -> None:
        """`accumulates` says whether the step has several batches."""

    def before_wrapping(self) -> None:
        """Of a model whose steps will be in passes."""

    @property
    def moves_gradients(self) -> bool:
        """Whether the first two reductions give `.grad` new places, for which graphs should wait."""
        return False

    def begin_run(self) -> None:
        """The loop has wrapped the model, and taken no step."""

    def end_run(self) -> None:
        """Lets go of what lasts from step to step."""

    def backward(self, loss: Tensor, last: bool) -> None:
        """`last` says whether it is the step's last pass."""
        with torch.autocast(loss.device.type, enabled=False):
            loss.backward() if self.accelerator is None else self.accelerator.backward(loss)
