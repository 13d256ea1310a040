"""The KTO loss, on pairs or on unpaired rows."""

from typing import Any

import torch
from torch import Tensor

from trl_fused.losses.base import FusedLinearLoss, LossOutput, count_rows, per_example
from trl_fused.objectives import KTOObjective


class FusedLinearKTOLoss(FusedLinearLoss):
    """The settings are those of TRL's `KTOConfig`, and `options` those of every loss module. An example is a row."""

    def __init__(
        self,
        beta: float = 0.1,
        *,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._objective = KTOObjective(beta, "kto", desirable_weight, undesirable_weight)

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        *,
        ref_chosen_logps: Tensor | None = None,
        ref_rejected_logps: Tensor | None = None,
        desirable: Tensor | None = None,
        ref_logps: Tensor | None = None,
        kl: Tensor | float = 0.0,
        bias: Tensor | None = None,
    ) -> LossOutput:
        """Takes pairs, chosen half first, with `ref_chosen_logps` and `ref_rejected_logps`, [B] each; or rows in any
        order, with `desirable` (bool) and `ref_logps`, [rows] each. `kl` is one number, used as given and without
        gradient; at 0 the loss is unpaired APO-zero.
        """
        paired = ref_chosen_logps is not None or ref_rejected_logps is not None
        if paired == (desirable is not None or ref_logps is not None):
            raise ValueError("Pass either ref_chosen_logps and ref_rejected_logps, or desirable and ref_logps.")
        count = count_rows(hidden, paired)
        if paired:
            sides = {"ref_chosen_logps": ref_chosen_logps, "ref_rejected_logps": ref_rejected_logps}
            ref_logps = torch.cat([per_example(name, values, count, hidden) for name, values in sides.items()])
            desirable = torch.arange(2 * count, device=hidden.device) < count
        else:
            ref_logps = per_example("ref_logps", ref_logps, count, hidden)
            desirable = per_example("desirable", desirable, count, hidden)
            if desirable.dtype != torch.bool:
                raise ValueError(f"desirable must have dtype bool; got {desirable.dtype}. Pass labels > 0, say.")
        if isinstance(kl, Tensor):
            if kl.numel() != 1:
                raise ValueError(f"kl must be one number for the whole batch; got shape {list(kl.shape)}.")
            kl = kl.detach().reshape(())

        logps = self._score(hidden, weight, targets, bias)[0].logps.sum(1)
        ratios = logps - ref_logps.float()
        loss = self._reduce(self._objective(ratios, desirable, kl))
        rewards = self._objective.beta * ratios.detach()
        chosen, rejected = (slice(count), slice(count, None)) if paired else (desirable, ~desirable)
        return LossOutput(loss, logps[chosen], logps[rejected], rewards[chosen], rewards[rejected])
