"""Hidden states to per-token log-probs. This package knows tensors only."""

from trl_fused.kernels.head.api import linear_logps
from trl_fused.kernels.head.function import backend_for, score_hidden
from trl_fused.kernels.head.reference import score_logits
from trl_fused.kernels.head.types import Detail, LogitTransform, TokenScores

__all__ = [
    "Detail",
    "LogitTransform",
    "TokenScores",
    "backend_for",
    "linear_logps",
    "score_hidden",
    "score_logits",
]
