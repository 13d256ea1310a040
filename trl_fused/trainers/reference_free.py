"""What CPO and ORPO share: no reference model, and the shape of their TRL parents."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from trl_fused.batch import ScoringInputs, Sequences, build_sequences, pad_to
from trl_fused.batch.sequences import IGNORE_INDEX
from trl_fused.kernels.head import Detail
from trl_fused.objectives import CPOObjective, ORPOObjective
from trl_fused.objectives.terms import halves
from trl_fused.runtime.scorer import Scored
from trl_fused.step.metrics import Means
from trl_fused.step.step import Losses, Step, log_pairs
from trl_fused.trainers.base import FusedTrainer
from trl_fused.trainers.row_checks import CheckedLabels

_SIDES = ("chosen", "rejected")


def read_labelled_pairs(batch: Mapping[str, Any], score_chosen_prompt: bool = False) -> ScoringInputs:
    """From a batch of TRL's CPO or ORPO collator."""
    width = max(batch[f"{side}_input_ids"].shape[1] for side in _SIDES)
    ids, mask, labels = (
        torch.cat([pad_to(batch[f"{side}_{key}"], width, padding) for side in _SIDES])
        for key, padding in (("input_ids", 0), ("attention_mask", 0), ("labels", IGNORE_INDEX))
    )
    chosen = torch.arange(len(ids)) < len(ids) // 2 if score_chosen_prompt else None
    return ScoringInputs([build_sequences(ids, mask, labels != IGNORE_INDEX, score_prompt=chosen)])


class ReferenceFreeTrainer(CheckedLabels, FusedTrainer):
    """An encoder-decoder model takes TRL's own step."""

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        if args is None:
            raise ValueError(f"{type(self).__name__} needs args, a {self._name}Config.")
        super().__init__(model, args, *more, **options)
        self._objective()
        self._start()
        self._announce()

    def _objective(self) -> CPOObjective | ORPOObjective:
        raise NotImplementedError

    def _nll(self, token_logps: Tensor) -> Tensor:
        """What is logged as nll_loss, summed over each chosen sequence."""
        return -halves(token_logps)[0].sum(1)

    def _sequence_logps(self, token_logps: Tensor, sequences: Sequences) -> Tensor:
        terms = self._objective()(token_logps, sequences.loss_mask & sequences.completion_mask)
        return torch.cat([terms.chosen_logps, terms.rejected_logps])

    def _max_length(self) -> int | None:
        return self.max_length

    def _losses(self, model: nn.Module, step: Step, means: Means) -> tuple[Losses, Scored]:
        scored = self._policy.score(model, step.inputs, Detail.METRICS, self.aux_loss_enabled)
        scores = scored.groups[0].map(step.real)
        mask = step.real(step.sequences.loss_mask & step.sequences.completion_mask)
        terms = self._objective()(scores.logps, mask)

        log_pairs(means, terms, scores, mask)
        means.add("nll_loss", self._nll(scores.logps), count=step.chosen_tokens)
        for side, lengths in zip(_SIDES, halves(mask.sum(1)), strict=True):
            means.add(f"lengths/{side}", lengths)
        assert scores.mean_logit is not None
        self._last_logits = (halves(scores.mean_logit * mask), halves(mask))
        return Losses(terms.per_pair, terms.per_token), scored

    def _router_loss(self, scored: Scored) -> Tensor | None:
        return scored.aux_loss if self.aux_loss_enabled else None

    def _router_weight(self) -> float:
        return self.aux_loss_coef

    def get_batch_loss_metrics(self, model: nn.Module, batch: Any, train_eval: str = "train") -> tuple[Tensor, Any]:
        if self.is_encoder_decoder:
            return super().get_batch_loss_metrics(model, batch, train_eval)
        loss = self._loss(model, batch)
        if train_eval == "train":
            return loss, {}
        # TRL hands these two to compute_metrics as the batch's predictions.
        sides = zip(_SIDES, *self._last_logits, strict=True)
        return loss, {f"eval_logits/{side}": logits.sum() / mask.sum().clamp(min=1) for side, logits, mask in sides}

    def store_metrics(self, *args: Any, **kwargs: Any) -> None:
        if self.is_encoder_decoder:
            super().store_metrics(*args, **kwargs)

    def concatenated_forward(self, model: nn.Module, batch: Mapping[str, Any]) -> Any:
        """As `DPOTrainer.concatenated_forward`. For an encoder-decoder model it is TRL's method, with TRL's result."""
        parent: Any = super(FusedTrainer, self) if self.is_encoder_decoder else super()
        return parent.concatenated_forward(model, batch)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return (Trainer if self.is_encoder_decoder else FusedTrainer)._get_dataloader(self, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        return (Trainer if self.is_encoder_decoder else FusedTrainer).get_batch_samples(self, *args, **kwargs)
