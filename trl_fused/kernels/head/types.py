"""What goes into the head besides tensors, and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


class Detail(IntEnum):
    """How much to report of each token. Each level includes those below it."""

    LOGPS = 0
    METRICS = 1
    COLLISION = 2


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the projection y: softcap * tanh(scale * y / softcap), or scale * y without a cap."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, projection: Tensor) -> Tensor:
        logits = projection if self.scale == 1.0 else projection * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)


class TokenScores(NamedTuple):
    """What a model says of each token: float32 tensors of one shape, of which only `logps` is differentiable."""

    logps: Tensor
    entropy: Tensor | None = None  # from Detail.METRICS up
    mean_logit: Tensor | None = None  # from Detail.METRICS up
    is_top1: Tensor | None = None  # from Detail.METRICS up: 1 where the token is the most likely one
    log_collision: Tensor | None = None  # Detail.COLLISION: log of the sum of squared probabilities

    def map(self, change: Callable[[Tensor], Tensor]) -> "TokenScores":
        return TokenScores(change(self.logps), *(None if part is None else change(part) for part in self[1:]))

    @staticmethod
    def cat(chunks: list["TokenScores"]) -> "TokenScores":
        logps, *others = zip(*chunks, strict=True)
        return TokenScores(torch.cat(logps), *(None if parts[0] is None else torch.cat(parts) for parts in others))
