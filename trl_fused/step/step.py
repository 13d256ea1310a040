"""What a trainer is given for one batch, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_fused.batch import ScoringInputs, Sequences
from trl_fused.kernels.head import TokenScores
from trl_fused.objectives import PairTerms
from trl_fused.objectives.terms import halves
from trl_fused.step.metrics import Means


class Losses(NamedTuple):
    per_example: Tensor  # averaged over the step's examples
    per_token: Tensor | None = None  # sums, averaged over the step's chosen tokens


@dataclass(frozen=True)
class Step:
    batch: Mapping[str, Any]
    inputs: ScoringInputs
    sides: int  # sequences of the first group for each example: 2 for pairs
    examples: int  # the first so many are real; the rest repeat rows that another process has

    @property
    def sequences(self) -> Sequences:
        return self.inputs.groups[0]

    @property
    def chosen_tokens(self) -> int:
        return sum(self.sequences.scored_lengths[: self.examples])

    @property
    def tokens(self) -> int:
        return int(self.real(torch.tensor(self.sequences.lengths)).sum())

    def real(self, rows: Tensor) -> Tensor:
        """Of a tensor with one row for each sequence, those of the real examples."""
        if len(rows) == self.sides * self.examples:
            return rows
        return rows.unflatten(0, (self.sides, -1))[:, : self.examples].flatten(0, 1)


def log_pairs(means: Means, terms: PairTerms, scores: TokenScores, mask: Tensor) -> None:
    assert scores.mean_logit is not None
    sides = {
        "chosen": (terms.chosen_rewards, terms.chosen_logps),
        "rejected": (terms.rejected_rewards, terms.rejected_logps),
    }
    for (side, (rewards, logps)), logits, tokens in zip(
        sides.items(), halves(scores.mean_logit), halves(mask), strict=True
    ):
        means.add(f"logits/{side}", logits, tokens)
        means.add(f"rewards/{side}", rewards)
        means.add(f"logps/{side}", logps)
    means.add("rewards/accuracies", terms.chosen_rewards > terms.rejected_rewards)
    means.add("rewards/margins", terms.chosen_rewards - terms.rejected_rewards)
    for name, values in terms.diagnostics.items():
        means.add(name, values)
