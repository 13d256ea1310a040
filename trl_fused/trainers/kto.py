"""KTO."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import trl
from torch import Tensor, nn

from trl_fused.batch import ScoringInputs
from trl_fused.compat.patching import replaced
from trl_fused.kernels.head import Detail
from trl_fused.objectives import KTOObjective
from trl_fused.runtime.scorer import Scored
from trl_fused.step.metrics import Means
from trl_fused.step.step import Losses, Step
from trl_fused.trainers.config import FusedFields
from trl_fused.trainers.kl_partners import VisionCollator, spare_completions, with_kl_partners
from trl_fused.trainers.reference import ReferenceTrainer, read_sequences


@dataclass
class KTOConfig(FusedFields, trl.KTOConfig):
    """TRL's `KTOConfig`, with `use_fused_loss` and its overrides."""


def _read_rows(batch: Mapping[str, Any]) -> ScoringInputs:
    if "KL_input_ids" not in batch:
        return ScoringInputs([read_sequences(batch)], coupled=False)
    return ScoringInputs([read_sequences(batch), read_sequences(batch, "KL_")])


class KTOTrainer(ReferenceTrainer, trl.KTOTrainer):
    """TRL's `KTOTrainer`, with the same arguments. `args.use_fused_loss` picks the path, and `plan` reports it."""

    _trl_class = trl.KTOTrainer
    _config_class = KTOConfig
    _read = _read_rows
    _sides = 1
    _tokenizing = False

    @property
    def calculate_KL(self) -> bool:
        """False while TRL sets up or tokenizes: it would refuse a batch size of 1, and pair a lone row with itself."""
        return "_policy" in vars(self) and not self._tokenizing and self._objective().uses_kl

    @calculate_KL.setter
    def calculate_KL(self, value: bool) -> None:
        """TRL sets what follows from `loss_type`."""

    def _objective(self) -> KTOObjective:
        return KTOObjective(self.beta, self.loss_type, self.desirable_weight, self.undesirable_weight)

    def _set_up_objective(self) -> None:
        if self._objective().uses_kl and self._is_vision_dataset:
            spares = spare_completions(self.train_dataset, "train", "completion")
            self.data_collator: Any = VisionCollator(self.data_collator, spares)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        with replaced(self, "_tokenizing", True):
            dataset = super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        if not self._objective().uses_kl:
            return dataset
        with args.main_process_first():
            return with_kl_partners(dataset, dataset_name, args.per_device_train_batch_size)

    def _reference_columns(self, scored: Scored, step: Step) -> dict[str, Tensor]:
        return dict(zip(("ref_logps", "ref_KL_logps"), (group.logps.sum(1) for group in scored.groups), strict=False))

    def _losses(self, model: nn.Module, step: Step, means: Means) -> tuple[Losses, Scored]:
        objective = self._objective()
        scored, reference = self._score_both(model, step, Detail.METRICS)
        scores, mask = scored.groups[0].map(step.real), step.real(step.sequences.loss_mask)
        logps = scores.logps.sum(1)
        ratios = logps - step.real(reference["ref_logps"].to(mask.device))
        desirable = step.real(torch.as_tensor(step.batch["label"], device=mask.device)) > 0
        kl = self._estimate_kl(scored, reference, step) if objective.uses_kl else logps.new_zeros(())

        assert scores.entropy is not None and scores.mean_logit is not None
        self._count_tokens(step)
        means.add("kl", kl.expand(step.examples))
        means.add("entropy", scores.entropy, mask)
        for side, rows in (("chosen", desirable), ("rejected", ~desirable)):
            means.add(f"logits/{side}", scores.mean_logit, mask & rows[:, None])
            means.add(f"rewards/{side}", self.beta * ratios, rows)
            means.add(f"logps/{side}", logps, rows)
        return Losses(objective(ratios, desirable, kl)), scored

    def _estimate_kl(self, scored: Scored, reference: Mapping[str, Tensor], step: Step) -> Tensor:
        """The mean log-ratio of the mismatched sequences in all processes' batches, or 0 if that is negative."""
        if len(scored.groups) < 2:
            raise ValueError("loss_type='kto' needs KL sequences, but the batch has no KL_input_ids.")
        logps = scored.groups[1].logps.sum(1)
        ratios = step.real(logps - reference["ref_KL_logps"].to(logps.device))
        total, count = self.accelerator.reduce(torch.stack([ratios.sum(), ratios.new_full((), len(ratios))]), "sum")
        return (total / count).clamp(min=0)

    def _pop_metrics(self, mode: str) -> dict[str, float]:
        metrics = super()._pop_metrics(mode)
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics
