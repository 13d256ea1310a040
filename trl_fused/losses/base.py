"""What every loss module has: the head's settings, the reduction and the result."""

from dataclasses import dataclass

from torch import Tensor, nn

from trl_fused.kernels.head import Detail, LogitTransform, TokenScores
from trl_fused.kernels.head.api import check_settings, checked_scores
from trl_fused.kernels.head.workspace import MIB, default_workspace
from trl_fused.objectives.terms import require_choice


@dataclass(frozen=True)
class LossOutput:
    """Log-probs are differentiable and rewards are not. Of unpaired rows, "chosen" are the desirable ones."""

    loss: Tensor  # a scalar, or one for each example with reduction="none"
    chosen_logps: Tensor
    rejected_logps: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor
    nll_loss: Tensor | None = None  # the chosen answers' NLL per target token, for the paired losses


class FusedLinearLoss(nn.Module):
    """`reduction` is "mean", "sum" or "none". The other settings are those of `linear_logps`."""

    def __init__(
        self,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        workspace_mib: float | None = None,
    ) -> None:
        super().__init__()
        require_choice("reduction", reduction, ["mean", "sum", "none"])
        self.reduction, self.ignore_index, self.workspace_mib = reduction, ignore_index, workspace_mib
        self._transform = LogitTransform(logit_scale, softcap)
        check_settings(self._transform, workspace_mib)

    def _score(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, detail: Detail = Detail.LOGPS
    ) -> tuple[TokenScores, Tensor]:
        """The scores and the mask of the scored tokens, [rows, T] each."""
        workspace_mib = self.workspace_mib
        if workspace_mib is None and weight.requires_grad:
            # Less than `linear_logps` takes: a little time buys a peak below that of other fused losses.
            workspace_mib = max(default_workspace(0), 2 * weight.numel()) / MIB
        settings = (self.ignore_index, self._transform, detail, workspace_mib)
        return checked_scores(hidden, weight, targets, bias, *settings), targets != self.ignore_index

    def _reduce(self, losses: Tensor) -> Tensor:
        return losses if self.reduction == "none" else losses.sum() if self.reduction == "sum" else losses.mean()


def count_rows(hidden: Tensor, paired: bool) -> int:
    """The number of examples: of pairs, or of rows."""
    if hidden.ndim != 3 or len(hidden) == 0:
        raise ValueError(f"hidden must have shape [rows, T, H], with at least one row; got {list(hidden.shape)}.")
    if paired and len(hidden) % 2:
        raise ValueError(f"hidden has {len(hidden)} rows; a paired loss needs the chosen half, then the rejected half.")
    return len(hidden) // 2 if paired else len(hidden)


def per_example(name: str, values: Tensor | None, count: int, like: Tensor) -> Tensor:
    """`values`, detached, once they are known to be one for each example."""
    if not isinstance(values, Tensor) or values.shape != (count,):
        got = list(values.shape) if isinstance(values, Tensor) else values
        raise ValueError(f"{name} must be a tensor of shape [{count}], one value for each example; got {got}.")
    if values.device != like.device:
        raise ValueError(f"{name} is on device {values.device} and hidden on {like.device}; move them to one.")
    return values.detach()
