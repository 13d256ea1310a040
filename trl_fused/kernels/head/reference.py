"""Token scores from full logits: the unfused path, and the yardstick of the fused head."""

import torch
from torch import Tensor

from trl_fused.kernels.head.types import Detail, TokenScores

_METRIC_ROWS = 512


def score_logits(logits: Tensor, targets: Tensor, detail: Detail = Detail.LOGPS) -> TokenScores:
    """Scores `targets` [N] under `logits` [N, V], in float32 or wider."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_probs = logits.log_softmax(-1)
    logps = log_probs.gather(-1, targets[:, None])[:, 0]
    if detail == Detail.LOGPS:
        return TokenScores(logps)
    with torch.no_grad():
        # A few rows at a time, so that logging doesn't add copies of the logits to the peak.
        chunks = zip(*(part.split(_METRIC_ROWS) for part in (logits, log_probs, targets, logps)), strict=True)
        return TokenScores.cat([_describe(detail, *chunk) for chunk in chunks])._replace(logps=logps)


def _describe(detail: Detail, logits: Tensor, log_probs: Tensor, targets: Tensor, logps: Tensor) -> TokenScores:
    return TokenScores(
        logps,
        entropy=torch.special.entr(log_probs.exp()).sum(-1),
        mean_logit=logits.mean(-1),
        is_top1=(logits.argmax(-1) == targets).to(logps.dtype),
        log_collision=(2 * log_probs).logsumexp(-1) if detail == Detail.COLLISION else None,
    )
