"""DPO and its variants. Below, c and r are the chosen and rejected log-ratios of the policy to the reference."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from trl_fused.objectives.terms import PairTerms, halves, logistic, require_choice


class _Pairs(NamedTuple):
    """[B] each."""

    c: Tensor
    r: Tensor
    margin: Tensor  # f'(e^c) - f'(e^r) for the f-divergence; c - r for plain DPO
    token_margin: Tensor  # the same, with each side divided by its length
    policy_gap: Tensor  # the policy's chosen minus rejected log-prob
    reference_gap: Tensor


@dataclass(frozen=True)
class DPOObjective:
    """The settings carry the names of TRL's `DPOConfig`."""

    beta: float = 0.1
    loss_type: Sequence[str] = ("sigmoid",)
    loss_weights: Sequence[float] | None = None
    label_smoothing: float = 0.0
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    discopop_tau: float = 0.05
    ld_alpha: float | None = None
    use_weighting: bool = False

    def __post_init__(self) -> None:
        kinds = set(self.loss_type)
        for kind in self.loss_type or [""]:
            require_choice("loss_type", kind, [*_LOSSES, "sft"])
        require_choice("f_divergence_type", self.f_divergence_type, _DIVERGENCES)
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ValueError(f"loss_weights has {len(self.loss_weights)} entries for {len(self.loss_type)} loss types.")
        if self.f_divergence_type != "reverse_kl" and not kinds <= _TAKE_DIVERGENCE:
            raise ValueError(f"loss_type {sorted(kinds - _TAKE_DIVERGENCE)} needs f_divergence_type='reverse_kl'.")
        if self.use_weighting and kinds & {"aot", "aot_unpaired"}:
            raise ValueError("use_weighting weighs pairs, which the AOT losses sort apart. Drop one of the two.")
        if "exo_pair" in kinds and not 0 < self.label_smoothing < 1:
            raise ValueError("loss_type 'exo_pair' needs label_smoothing between 0 and 1, such as 1e-3.")
        if kinds & {"robust", "udpo"} and not 0 <= self.label_smoothing < 0.5:
            raise ValueError("loss_type 'robust' and 'udpo' need label_smoothing from 0 up to, but not at, 0.5.")

    def warn_of_unused_settings(self) -> None:
        if self.label_smoothing and not _TAKE_SMOOTHING.intersection(self.loss_type):
            warnings.warn(
                f"label_smoothing has no effect on loss_type {list(self.loss_type)}, as in TRL. "
                f"It applies to {sorted(_TAKE_SMOOTHING)}.",
                stacklevel=2,
            )

    def sequence_logps(self, token_logps: Tensor, mask: Tensor) -> Tensor:
        """Sums [2B, T] to [2B]. LD-DPO weighs by ld_alpha the tokens past the length of the pair's shorter answer."""
        if self.ld_alpha is None:
            return token_logps.sum(1)
        common = torch.minimum(*halves(mask.sum(1))).repeat(2)
        return torch.where(mask.cumsum(1) <= common[:, None], token_logps, self.ld_alpha * token_logps).sum(1)

    @property
    def sft_weight(self) -> float | None:
        weights = [weight for kind, weight in self._weighted() if kind == "sft"]
        return sum(weights) if weights else None

    @property
    def batch_term(self) -> str | None:
        """What makes a pair's loss depend on the other pairs of its batch."""
        if {"aot", "aot_unpaired"} & set(self.loss_type):
            return "the AOT loss"
        return "use_weighting with sft" if self.use_weighting and self.sft_weight is not None else None

    def __call__(
        self, token_logps: Tensor, mask: Tensor, ref_logps: Tensor, lengths: Tensor, log_collision: Tensor | None
    ) -> PairTerms:
        """`token_logps`, `mask` and `log_collision` are [2B, T], and 0 off the mask; the others are [2B]."""
        logps = self.sequence_logps(token_logps, mask)
        losses, rewards = self.contrast(logps, ref_logps, lengths)
        log_weights = None if log_collision is None else log_pair_weights(token_logps, mask, log_collision)
        return PairTerms(
            *self.weigh(losses, -halves(token_logps)[0].sum(1), log_weights), *halves(logps), *halves(rewards)
        )

    def contrast(self, logps: Tensor, ref_logps: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """The [B] losses of all types but "sft", and the [2B] rewards. The inputs are [2B]."""
        if lengths is None and (kinds := _TAKE_LENGTHS.intersection(self.loss_type)):
            raise ValueError(f"loss_type {sorted(kinds)} needs the answers' lengths, which only a step has.")
        ratios = logps - ref_logps
        scores = _DIVERGENCES[self.f_divergence_type](ratios, self.f_alpha_divergence_coef)
        per_token = scores if lengths is None else scores / lengths.clamp(min=1)
        pairs = _Pairs(*halves(ratios), *(torch.sub(*halves(each)) for each in (scores, per_token, logps, ref_logps)))
        terms = (weight * _LOSSES[kind](pairs, self) for kind, weight in self._weighted() if kind != "sft")
        return sum(terms, torch.zeros_like(pairs.c)), self.beta * ratios.detach()

    def weigh(
        self, losses: Tensor, chosen_nll: Tensor | None, log_weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The terms for each pair and for each chosen token, with WPO's weights if they are used."""
        per_token = None if self.sft_weight is None or chosen_nll is None else self.sft_weight * chosen_nll
        if not self.use_weighting:
            return losses, per_token
        assert log_weights is not None
        weights = log_weights.exp()
        return losses * weights, None if per_token is None else per_token * weights.mean()

    def _weighted(self) -> list[tuple[str, float]]:
        return list(zip(self.loss_type, self.loss_weights or [1.0] * len(self.loss_type), strict=True))


def log_pair_weights(token_logps: Tensor, mask: Tensor, log_collision: Tensor) -> Tensor:
    """WPO: the log of the product over both answers of the geometric mean of p(token) / sum of p^2."""
    return torch.add(*halves((token_logps.detach() - log_collision).sum(1) / mask.sum(1).clamp(min=1)))


def _alpha_divergence(ratios: Tensor, alpha: float) -> Tensor:
    """(t^(alpha - 1) - 1) / (alpha - 1), with the exponent held where float32 can follow."""
    return ratios if abs(alpha - 1) < 1e-6 else torch.expm1(((alpha - 1) * ratios).clamp(max=80)) / (alpha - 1)


# f'(t) at t = exp(log-ratio).
_DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda ratios, _: ratios,
    "forward_kl": lambda ratios, _: -torch.expm1(-ratios),
    "js_divergence": lambda ratios, _: math.log(2) + logsigmoid(ratios),
    "alpha_divergence": _alpha_divergence,
}


def _sigmoid(p: _Pairs, o: DPOObjective) -> Tensor:
    """DPO: -log sigmoid(beta * margin)."""
    return logistic(o.beta * p.margin)


def _sigmoid_norm(p: _Pairs, o: DPOObjective) -> Tensor:
    """DPO on the margin per token."""
    return logistic(o.beta * p.token_margin)


def _hinge(p: _Pairs, o: DPOObjective) -> Tensor:
    """SLiC: max(0, 1 - beta * margin)."""
    return torch.relu(1 - o.beta * p.margin)


def _ipo(p: _Pairs, o: DPOObjective) -> Tensor:
    """IPO: (margin per token - 1 / (2 beta))^2."""
    return (p.token_margin - 0.5 / o.beta).square()


def _exo_pair(p: _Pairs, o: DPOObjective) -> Tensor:
    """EXO: KL(Bernoulli(sigmoid(beta * margin)) || Bernoulli(1 - eps))."""
    sides = ((o.beta * p.margin, 1 - o.label_smoothing), (-o.beta * p.margin, o.label_smoothing))
    return torch.add(*(logit.sigmoid() * (logsigmoid(logit) - math.log(prior)) for logit, prior in sides))


def _nca_pair(p: _Pairs, o: DPOObjective) -> Tensor:
    """NCA: -log sigmoid(beta c) - (log sigmoid(-beta c) + log sigmoid(-beta r)) / 2."""
    return logistic(o.beta * p.c) + (logistic(-o.beta * p.c) + logistic(-o.beta * p.r)) / 2


def _robust(p: _Pairs, o: DPOObjective) -> Tensor:
    """Robust DPO: ((1 - eps) L(margin) - eps L(-margin)) / (1 - 2 eps), with L the DPO loss."""
    return logistic(o.beta * p.margin, -o.label_smoothing / (1 - 2 * o.label_smoothing))


def _bco_pair(p: _Pairs, o: DPOObjective) -> Tensor:
    """BCO: -log sigmoid(beta c) - log sigmoid(-beta r)."""
    return logistic(o.beta * p.c) + logistic(-o.beta * p.r)


def _sppo_hard(p: _Pairs, o: DPOObjective) -> Tensor:
    """SPPO with hard labels: (c - 1 / (2 beta))^2 + (r + 1 / (2 beta))^2."""
    return (p.c - 0.5 / o.beta).square() + (p.r + 0.5 / o.beta).square()


def _aot(p: _Pairs, o: DPOObjective) -> Tensor:
    """AOT: the smoothed DPO loss between the batch's sorted policy gaps and sorted reference gaps."""
    return logistic(o.beta * (p.policy_gap.sort().values - p.reference_gap.sort().values), o.label_smoothing)


def _aot_unpaired(p: _Pairs, o: DPOObjective) -> Tensor:
    """AOT without pairs: the smoothed DPO loss between the batch's sorted c and sorted r."""
    return logistic(o.beta * (p.c.sort().values - p.r.sort().values), o.label_smoothing)


def _apo_zero(p: _Pairs, o: DPOObjective) -> Tensor:
    """APO-zero: sigmoid(-beta c) + sigmoid(beta r)."""
    return torch.sigmoid(-o.beta * p.c) + torch.sigmoid(o.beta * p.r)


def _apo_down(p: _Pairs, o: DPOObjective) -> Tensor:
    """APO-down: sigmoid(beta c) + sigmoid(beta (r - c))."""
    return torch.sigmoid(o.beta * p.c) + torch.sigmoid(o.beta * (p.r - p.c))


def _discopop(p: _Pairs, o: DPOObjective) -> Tensor:
    """DiscoPOP: with z = beta * margin, from -log sigmoid(z) to exp(-z) as sigmoid(z / tau) goes from 0 to 1."""
    z = o.beta * p.margin
    return torch.sigmoid(-z / o.discopop_tau) * logistic(z) + torch.exp(logsigmoid(z / o.discopop_tau) - z)


def _udpo(p: _Pairs, o: DPOObjective) -> Tensor:
    """UDPO: -(1 + sqrt a) / (1 - sqrt a) * log((e^z + a) / (e^z + 1)), with z = beta * margin, a = eps / (1 - eps)."""
    z, a = o.beta * p.margin, o.label_smoothing / (1 - o.label_smoothing)
    if a == 0:
        return logistic(z)
    return (1 + a**0.5) / (1 - a**0.5) * -torch.logaddexp(logsigmoid(z), math.log(a) + logsigmoid(-z))


_LOSSES: dict[str, Callable[[_Pairs, DPOObjective], Tensor]] = {
    "sigmoid": _sigmoid,
    "sigmoid_norm": _sigmoid_norm,
    "hinge": _hinge,
    "ipo": _ipo,
    "exo_pair": _exo_pair,
    "nca_pair": _nca_pair,
    "robust": _robust,
    "bco_pair": _bco_pair,
    "sppo_hard": _sppo_hard,
    "aot": _aot,
    "aot_unpaired": _aot_unpaired,
    "apo_zero": _apo_zero,
    "apo_down": _apo_down,
    "discopop": _discopop,
    "udpo": _udpo,
}
_TAKE_LENGTHS = {"ipo", "sigmoid_norm"}
_TAKE_SMOOTHING = {"exo_pair", "robust", "aot", "aot_unpaired", "udpo"}
_TAKE_DIVERGENCE = {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo", "sft"}
