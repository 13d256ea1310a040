"""CPO, SimPO and AlphaPO."""

from dataclasses import dataclass

import torch
from torch import Tensor
from trl.experimental import cpo

from trl_fused.objectives import CPOObjective
from trl_fused.trainers.config import FusedFields
from trl_fused.trainers.reference_free import ReferenceFreeTrainer, read_labelled_pairs


@dataclass
class CPOConfig(FusedFields, cpo.CPOConfig):
    """TRL's `CPOConfig`, with `use_fused_loss` and its overrides."""


class CPOTrainer(ReferenceFreeTrainer, cpo.CPOTrainer):
    """TRL's `CPOTrainer`, with the same arguments. `args.use_fused_loss` picks the path, and `plan` reports it."""

    _read = read_labelled_pairs

    def _objective(self) -> CPOObjective:
        gamma = getattr(self, "simpo_gamma", 0.0)
        return CPOObjective(self.beta, self.loss_type, self.label_smoothing, self.cpo_alpha, gamma, self.alpha)

    def _nll(self, token_logps: Tensor) -> Tensor:
        # TRL logs 0 where the term is switched off.
        return super()._nll(token_logps if self.cpo_alpha else torch.zeros_like(token_logps))
