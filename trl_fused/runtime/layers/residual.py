"""Lets a layer's own code run while its residual additions wait for the norms that follow them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from trl_fused.compat.linears import can_bypass, children_of, read_projection
from trl_fused.compat.modules import global_hook_tables, home_of, hook_tables
from trl_fused.model.layer_parts import Candidates, norm_form
from trl_fused.model.residuals import ResidualForm


@dataclass
class Residual:
    """Stands for `states + addend`. The layer only adds to it, and hands it to norms of ours."""

    add: Callable[[Tensor, Tensor], Tensor]
    half: torch.dtype | None  # what those norms may give in place of float32
    states: Tensor
    addend: Tensor | None = None

    def __add__(self, branch: Tensor) -> "Residual":
        return replace(self, states=self.value(), addend=branch)

    __radd__ = __add__

    def value(self) -> Tensor:
        if self.addend is not None:
            self.states, self.addend = self.add(self.states, self.addend), None
        return self.states


def takes_residual(form: ResidualForm) -> bool:
    """Whether the layer does, in place of its hidden states. Ask before the norms are replaced."""
    unseen = not any(global_hook_tables()) and all(map(can_bypass, form.norms))
    return bool(form.norms) and unseen and all(map(norm_form, form.norms))


def rounds_norms(layer: nn.Module, parts: Candidates, form: ResidualForm) -> bool:
    """Whether autocast rounds what the form's norms give before anything reads it."""
    if not form.only_projects:
        return False
    branches = [each for each in children_of(layer).values() if each is not None]
    hooks = (hook for each in branches for table in hook_tables(each) for hook in table.values())
    if not all(home_of(hook).startswith(("trl_fused.", "transformers.")) for hook in hooks):
        return False
    projections = (can_bypass(each) and read_projection(each) for each in (*parts.linears, *parts.adapters))
    # bitsandbytes answers in its input's dtype.
    dense = all(each and each.weight is not None for each in projections)
    return dense and not any("forward" in vars(each) for each in branches)
