"""What the paired objectives have in common."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class PairTerms:
    """The loss of B pairs is sum(per_pair) / pairs + sum(per_token) / chosen tokens.

    The caller divides, since only it knows how many pairs and tokens the whole step has.
    """

    per_pair: Tensor  # [B]
    per_token: Tensor | None  # [B], each summed over a chosen sequence's tokens
    chosen_logps: Tensor  # [B]
    rejected_logps: Tensor  # [B]
    chosen_rewards: Tensor  # [B], detached
    rejected_rewards: Tensor  # [B], detached


def halves(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen and the rejected half of the first dimension."""
    return pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]


def logistic(logit: Tensor, smoothing: float = 0.0) -> Tensor:
    """-(1 - smoothing) log sigmoid(logit) - smoothing log sigmoid(-logit)."""
    if smoothing == 0:
        return -logsigmoid(logit)
    return -(1 - smoothing) * logsigmoid(logit) - smoothing * logsigmoid(-logit)


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}.")
