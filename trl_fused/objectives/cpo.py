"""CPO, SimPO and AlphaPO, which need no reference model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_fused.objectives.terms import PairTerms, halves, logistic, require_choice


@dataclass(frozen=True)
class CPOObjective:
    """The settings carry the names of TRL's `CPOConfig`; `cpo_alpha` weighs the chosen answers' NLL."""

    beta: float = 0.1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    cpo_alpha: float = 1.0
    simpo_gamma: float = 0.5
    alpha: float = 0.0

    def __post_init__(self) -> None:
        require_choice("loss_type", self.loss_type, ["sigmoid", "hinge", "ipo", "simpo"])

    def __call__(self, token_logps: Tensor, mask: Tensor) -> PairTerms:
        """Both are [2B, T], and `token_logps` is 0 off the mask."""
        logps = self.sequence_logps(token_logps, mask)
        losses, rewards = self.contrast(logps)
        nll = -self.cpo_alpha * halves(token_logps)[0].sum(1) if self.cpo_alpha else None
        return PairTerms(losses, nll, *halves(logps), *halves(rewards))

    def sequence_logps(self, token_logps: Tensor, mask: Tensor) -> Tensor:
        sums = token_logps.sum(1)
        return sums / mask.sum(1).clamp(min=1) if self.loss_type in ("ipo", "simpo") else sums

    def contrast(self, logps: Tensor) -> tuple[Tensor, Tensor]:
        """The [B] losses and the [2B] rewards."""
        # AlphaPO: (1 - p^-alpha) / alpha, which tends to log p as alpha tends to 0.
        rewards = -torch.expm1(-self.alpha * logps) / self.alpha if self.alpha else logps
        return self._loss(torch.sub(*halves(rewards))), self.beta * rewards.detach()

    def _loss(self, margin: Tensor) -> Tensor:
        if self.loss_type == "hinge":
            return torch.relu(1 - self.beta * margin)
        if self.loss_type == "ipo":
            return (margin - 0.5 / self.beta).square()
        target = self.simpo_gamma if self.loss_type == "simpo" else 0.0
        return logistic(self.beta * margin - target, self.label_smoothing)
