"""Linear layers that get the same input, as those of query, key and value do, share its cast and its gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_fused.compat.modules import edits_of


@dataclass
class GradientSum:
    """Each layer's product adds into it, where autograd would take a pass of its own for each."""

    value: Tensor | None = None


class SharedInput:
    """Remembers the latest input."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._given: Tensor | None = None
        self._state: object = None
        self._prepared: tuple[Tensor, GradientSum | None] | None = None

    def prepare(self, states: Tensor, dtype: torch.dtype, sums: bool) -> tuple[Tensor, GradientSum | None]:
        """Contiguous and in `dtype`."""
        differentiable = states.requires_grad and torch.is_grad_enabled()
        state = (dtype, sums, differentiable, edits_of(states))
        if self._prepared is not None and self._given is states and self._state == state:
            return self._prepared
        total = GradientSum() if sums and differentiable else None
        prepared = states.to(dtype).contiguous() if total is None else _Summed.apply(states, dtype, total)
        # Nothing counts the writes to a tensor of inference mode.
        if (total is not None or not differentiable) and not states.is_inference():
            self._given, self._state, self._prepared = states, state, (prepared, total)
        return prepared, total


class _Summed(torch.autograd.Function):
    """Only our layers see its output. They hand autograd no gradient, which still runs this after all of them.

    In a partial backward pass, which may end before this, they leave the sum to autograd.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, dtype: torch.dtype, total: GradientSum) -> Tensor:
        ctx.total = total
        ctx.set_materialize_grads(False)
        return states.detach().to(dtype).contiguous()

    @staticmethod
    def backward(ctx: Any, given: Tensor | None) -> tuple[Tensor | None, ...]:
        summed, ctx.total.value = ctx.total.value, None
        return summed if given is None else given, None, None
