"""KTO, on rows that are each desirable or not."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_fused.objectives.terms import require_choice


@dataclass(frozen=True)
class KTOObjective:
    """The settings carry the names of TRL's `KTOConfig`."""

    beta: float = 0.1
    loss_type: str = "kto"
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def __post_init__(self) -> None:
        require_choice("loss_type", self.loss_type, ["kto", "apo_zero_unpaired"])

    @property
    def uses_kl(self) -> bool:
        """Unpaired APO-zero is KTO with a KL term of 0."""
        return self.loss_type == "kto"

    def __call__(self, ratios: Tensor, desirable: Tensor, kl: Tensor | float) -> Tensor:
        """w_d sigmoid(beta (kl - ratio)) for a desirable row, and w_u sigmoid(beta (ratio - kl)) for another."""
        gain = self.beta * (ratios - kl)
        return torch.where(
            desirable, self.desirable_weight * torch.sigmoid(-gain), self.undesirable_weight * torch.sigmoid(gain)
        )
