"""The public head, with its checks."""

import math

import torch
from torch import Tensor

from trl_fused.compat.devices import FLOATS
from trl_fused.kernels.head.function import score_hidden
from trl_fused.kernels.head.types import Detail, LogitTransform, TokenScores


def linear_logps(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    workspace_mib: float | None = None,
) -> Tensor:
    """Log-probs of `targets` under softmax(hidden @ weight.T + bias), without building the logits.

    Args:
        hidden: `[..., H]`, in bf16, fp16 or fp32. Under autocast, the product is taken in autocast's dtype.
        weight: `[V, H]`.
        targets: `[...]`, aligned with `hidden`: the caller shifts.
        bias: `[V]`.
        ignore_index: Targets of this value are not scored.
        logit_scale: Multiplies the logits, bias included.
        softcap: If given, the scaled logits z become `softcap * tanh(z / softcap)`.
        workspace_mib: Bounds the scratch memory. `None` picks a bound from the weight's size; `math.inf` lifts it.

    Returns:
        Float32 `[...]`, differentiable in `hidden`, `weight` and `bias`, and 0 at ignored targets.

    Raises:
        ValueError: A shape, dtype, device or setting is wrong, or a target lies outside the vocabulary. Checking the
            targets waits for the device once.
    """
    transform = LogitTransform(logit_scale, softcap)
    check_settings(transform, workspace_mib)
    return checked_scores(hidden, weight, targets, bias, ignore_index, transform, Detail.LOGPS, workspace_mib).logps


@torch.compiler.disable
def checked_scores(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    transform: LogitTransform,
    detail: Detail,
    workspace_mib: float | None,
) -> TokenScores:
    """Scores in the shape of `targets`. Only the tokens that aren't ignored reach the head."""
    _check_tensors(hidden, weight, targets, bias)
    flat, rows = targets.reshape(-1).long(), hidden.reshape(targets.numel(), hidden.shape[-1])
    scored = flat != ignore_index
    outside = scored & ((flat < 0) | (flat >= len(weight)))
    outside_count, scored_count = torch.stack([outside, scored]).sum(1).tolist()
    if outside_count:
        raise ValueError(
            f"Target {int(flat[outside][0])} is outside the vocabulary of {len(weight)} tokens and is not ignore_index "
            f"({ignore_index}); {outside_count} targets are so. Check that the tokenizer belongs to the model."
        )
    settings = (bias, transform, detail, workspace_mib)
    if scored_count == len(flat):
        return score_hidden(rows, weight, flat, *settings).map(lambda part: part.reshape(targets.shape))
    index = scored.to(torch.uint8).argsort(descending=True, stable=True)[:scored_count]
    scores = score_hidden(rows.index_select(0, index), weight, flat[index], *settings)
    return scores.map(lambda part: part.new_zeros(len(flat)).index_copy(0, index, part).view(targets.shape))


def _check_tensors(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1] or weight.numel() == 0:
        raise ValueError(
            f"hidden must have shape [..., H] and weight [V, H]; got {list(hidden.shape)} and {list(weight.shape)}."
        )
    if targets.shape != hidden.shape[:-1]:
        raise ValueError(f"targets must have shape {list(hidden.shape[:-1])}, like hidden; got {list(targets.shape)}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape [{len(weight)}], one for each row of weight; got {list(bias.shape)}.")
    if targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool:
        raise ValueError(f"targets must be integers; got dtype {targets.dtype}.")
    for name, tensor in {"hidden": hidden, "weight": weight, "bias": bias, "targets": targets}.items():
        if tensor is None:
            continue
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on device {tensor.device} and hidden on {hidden.device}; move them to one.")
        if hasattr(tensor, "full_tensor"):
            raise ValueError(f"{name} is sharded (a DTensor); pass {name}.full_tensor().")
        if tensor is not targets and tensor.dtype not in FLOATS:
            raise ValueError(f"{name} must have dtype bfloat16, float16 or float32; got {tensor.dtype}.")


def check_settings(transform: LogitTransform, workspace_mib: float | None) -> None:
    logit_scale, softcap = transform.scale, transform.softcap
    if not math.isfinite(logit_scale):
        raise ValueError(f"logit_scale must be finite; got {logit_scale}.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number, or None for no cap; got {softcap}.")
    if workspace_mib is not None and not workspace_mib > 0:
        raise ValueError(f"workspace_mib must be positive; got {workspace_mib}.")
