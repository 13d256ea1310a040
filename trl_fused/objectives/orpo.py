"""ORPO: the chosen sequence's NLL, plus beta times -log sigmoid(log odds(chosen) - log odds(rejected))."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_fused.objectives.terms import PairTerms, halves, logistic

# Float32 can't tell a probability this close to 1 from 1, whose odds are infinite.
_CERTAIN = -torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class ORPOObjective:
    beta: float = 0.1

    def __call__(self, token_logps: Tensor, mask: Tensor) -> PairTerms:
        """Both are [2B, T]. The odds are those of the tokens on the mask; the NLL counts every scored token."""
        logps = self.sequence_logps(token_logps, mask)
        losses, nll = self.beta * logistic(log_odds_gap(logps)), -halves(token_logps)[0].sum(1)
        return PairTerms(losses, nll, *halves(logps), *halves(self.beta * logps.detach()))

    def sequence_logps(self, token_logps: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, token_logps, 0).sum(1) / mask.sum(1).clamp(min=1)


def log_odds_gap(logps: Tensor) -> Tensor:
    """log odds(chosen) - log odds(rejected), from [2B] mean log-probs."""
    return torch.sub(*halves(logps - torch.log(-torch.expm1(logps.clamp(max=_CERTAIN)))))
