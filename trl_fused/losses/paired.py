"""Losses on pairs. Each takes `hidden` [2B, T, H], `weight` [V, H] and `targets` [2B, T], the chosen half first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trl_fused.kernels.head import Detail
from trl_fused.losses.base import FusedLinearLoss, LossOutput, count_rows, per_example
from trl_fused.objectives import CPOObjective, DPOObjective, ORPOObjective, PairTerms
from trl_fused.objectives.terms import halves


class _PairedLoss(FusedLinearLoss):
    def _output(self, terms: PairTerms, token_logps: Tensor, mask: Tensor) -> LossOutput:
        tokens, losses = halves(mask)[0].sum().clamp(min=1), terms.per_pair
        if terms.per_token is not None:
            # Each pair carries its share of the token mean, so the three reductions agree.
            losses = losses + terms.per_token * (len(losses) / tokens)
        nll = -halves(token_logps)[0].sum() / tokens
        return LossOutput(
            self._reduce(losses),
            terms.chosen_logps,
            terms.rejected_logps,
            terms.chosen_rewards,
            terms.rejected_rewards,
            nll,
        )


class FusedLinearDPOLoss(_PairedLoss):
    """DPO and its variants. The settings are those of TRL's `DPOConfig`, and `options` those of every loss module."""

    def __init__(
        self,
        beta: float = 0.1,
        *,
        loss_type: str | Sequence[str] = "sigmoid",
        loss_weights: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        f_divergence_type: str = "reverse_kl",
        f_alpha_divergence_coef: float = 0.5,
        discopop_tau: float = 0.05,
        ld_alpha: float | None = None,
        use_weighting: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._objective = DPOObjective(
            beta,
            (loss_type,) if isinstance(loss_type, str) else tuple(loss_type),
            loss_weights,
            label_smoothing,
            f_divergence_type,
            f_alpha_divergence_coef,
            discopop_tau,
            ld_alpha,
            use_weighting,
        )
        self._objective.warn_of_unused_settings()

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        *,
        ref_chosen_logps: Tensor,
        ref_rejected_logps: Tensor,
        bias: Tensor | None = None,
    ) -> LossOutput:
        """The reference log-probs are [B], summed over each answer; with `ld_alpha`, weighted as the policy's are."""
        pairs = count_rows(hidden, paired=True)
        ref_chosen = per_example("ref_chosen_logps", ref_chosen_logps, pairs, hidden)
        ref_rejected = per_example("ref_rejected_logps", ref_rejected_logps, pairs, hidden)
        detail = Detail.COLLISION if self._objective.use_weighting else Detail.LOGPS
        scores, mask = self._score(hidden, weight, targets, bias, detail)
        reference = torch.cat([ref_chosen, ref_rejected]).float()
        terms = self._objective(scores.logps, mask, reference, mask.sum(1), scores.log_collision)
        return self._output(terms, scores.logps, mask)


class _ReferenceFreeLoss(_PairedLoss):
    _objective: CPOObjective | ORPOObjective

    def forward(self, hidden: Tensor, weight: Tensor, targets: Tensor, *, bias: Tensor | None = None) -> LossOutput:
        count_rows(hidden, paired=True)
        scores, mask = self._score(hidden, weight, targets, bias)
        return self._output(self._objective(scores.logps, mask), scores.logps, mask)


class FusedLinearCPOLoss(_ReferenceFreeLoss):
    """-log sigmoid(beta (chosen_logp - rejected_logp)), plus `nll_scale` times the chosen answers' NLL per token."""

    def __init__(
        self, beta: float = 1.0, nll_scale: float = 1.0, *, label_smoothing: float = 0.0, **options: Any
    ) -> None:
        super().__init__(**options)
        self._objective = CPOObjective(beta, "sigmoid", label_smoothing, nll_scale)


class FusedLinearSimPOLoss(_ReferenceFreeLoss):
    """-log sigmoid(beta (chosen_logp - rejected_logp) - gamma), on log-probs per token. `alpha` gives AlphaPO."""

    def __init__(
        self,
        beta: float = 2.0,
        gamma: float = 0.5,
        *,
        nll_scale: float = 0.0,
        label_smoothing: float = 0.0,
        alpha: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._objective = CPOObjective(beta, "simpo", label_smoothing, nll_scale, gamma, alpha)


class FusedLinearORPOLoss(_ReferenceFreeLoss):
    """The chosen answers' NLL per token, plus `beta` times -log sigmoid of the log odds ratio."""

    def __init__(self, beta: float = 0.1, **options: Any) -> None:
        super().__init__(**options)
        self._objective = ORPOObjective(beta)
