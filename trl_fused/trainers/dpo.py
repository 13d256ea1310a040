"""DPO."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import trl
from torch import Tensor, nn

from trl_fused.batch import ScoringInputs, Sequences
from trl_fused.kernels.head import Detail
from trl_fused.objectives import DPOObjective
from trl_fused.objectives.terms import halves
from trl_fused.runtime.scorer import Scored
from trl_fused.step.metrics import Means
from trl_fused.step.step import Losses, Step, log_pairs
from trl_fused.trainers.config import FusedFields
from trl_fused.trainers.reference import ReferenceTrainer, read_sequences

_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


@dataclass
class DPOConfig(FusedFields, trl.DPOConfig):
    """TRL's `DPOConfig`, with `use_fused_loss` and its overrides."""


def _read_pairs(batch: Mapping[str, Any]) -> ScoringInputs:
    sequences = read_sequences(batch)
    if len(sequences.lengths) % 2:
        raise ValueError(f"The batch has {len(sequences.lengths)} rows; it needs a chosen half and a rejected half.")
    return ScoringInputs([sequences])


class DPOTrainer(ReferenceTrainer, trl.DPOTrainer):
    """TRL's `DPOTrainer`, with the same arguments. `args.use_fused_loss` picks the path, and `plan` reports it."""

    _trl_class = trl.DPOTrainer
    _config_class = DPOConfig
    _read = _read_pairs

    def _objective(self) -> DPOObjective:
        # Read at every step, as in TRL, so that a callback can change beta.
        return DPOObjective(
            self.beta,
            self.loss_types,
            self.loss_weights,
            self.label_smoothing,
            self.f_divergence_type,
            self.f_alpha_divergence_coef,
            self.args.discopop_tau,
            self.ld_alpha,
            self.use_weighting,
        )

    def _set_up_objective(self) -> None:
        self._objective().warn_of_unused_settings()

    def _sequence_logps(self, token_logps: Tensor, sequences: Sequences) -> Tensor:
        return self._objective().sequence_logps(token_logps, sequences.loss_mask)

    def _reference_columns(self, scored: Scored, step: Step) -> dict[str, Tensor]:
        return dict(zip(_COLUMNS, halves(self._sequence_logps(scored.groups[0].logps, step.sequences)), strict=True))

    def _losses(self, model: nn.Module, step: Step, means: Means) -> tuple[Losses, Scored]:
        scored, reference = self._score_both(model, step, Detail.COLLISION if self.use_weighting else Detail.METRICS)
        scores, mask = scored.groups[0].map(step.real), step.real(step.sequences.loss_mask)
        ref_logps = step.real(torch.cat([reference[column] for column in _COLUMNS]).to(mask.device))
        lengths = step.real(step.sequences.completion_mask).sum(1)
        terms = self._objective()(scores.logps, mask, ref_logps, lengths, scores.log_collision)

        assert scores.entropy is not None and scores.is_top1 is not None
        self._count_tokens(step)
        means.add("entropy", scores.entropy, mask)
        means.add("mean_token_accuracy", halves(scores.is_top1)[0], count=step.chosen_tokens)
        log_pairs(means, terms, scores, mask)
        return Losses(terms.per_pair, terms.per_token), scored
