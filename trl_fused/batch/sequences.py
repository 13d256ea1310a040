"""The one builder of `input_ids`, `attention_mask` and `loss_mask`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trl_fused.batch.transfer import to_device

IGNORE_INDEX = -100
_PER_TOKEN_INPUTS = ("token_type_ids", "mm_token_type_ids", "cross_attention_mask")
_JOINED_KEYS = ("prompt_input_ids", "prompt_attention_mask", "completion_input_ids", "completion_attention_mask")


@dataclass(frozen=True)
class Sequences:
    """B sequences, padded on the right, with N scored tokens among them."""

    input_ids: Tensor  # [B, T]
    attention_mask: Tensor  # [B, T] int64
    completion_mask: Tensor  # [B, T] bool
    loss_mask: Tensor  # [B, T] bool: the scored tokens, never a row's first
    scored: Tensor  # [N] their places in the flattened [B, T]
    targets: Tensor  # [N] their ids
    lengths: list[int]  # [B] these two stay on the host, so that counting never waits for the device
    scored_lengths: list[int]  # [B]
    extras: dict[str, Tensor]  # further model inputs, such as images

    def spread(self, values: Tensor) -> Tensor:
        """[N] to [B, T], with 0 at the tokens that aren't scored."""
        flat = values.new_zeros(self.loss_mask.numel(), device=self.scored.device)
        return flat.index_copy(0, self.scored, values.to(flat.device)).view_as(self.loss_mask)


def build_sequences(
    input_ids: Tensor,
    attention_mask: Tensor,
    completion_mask: Tensor,
    *,
    max_length: int | None = None,
    truncation_mode: str = "keep_start",
    keep_width: bool = False,
    score_prompt: Tensor | None = None,
    extras: Mapping[str, Tensor] | None = None,
) -> Sequences:
    """Flushes each row left, cuts it to `max_length` and marks the tokens to score. Works on the CPU.

    Args:
        input_ids, attention_mask, completion_mask: [B, T], padded anywhere. An id of -100 is padding.
        keep_width: Keeps the padding that a collator chose: its width and its ids. Otherwise padding is 0.
        score_prompt: [B] bool, the rows whose prompt is scored too.
        extras: Further model inputs. Those with an entry for each token move with their tokens.
    """
    if truncation_mode not in ("keep_start", "keep_end"):
        raise ValueError(f"truncation_mode is {truncation_mode!r}; it must be 'keep_start' or 'keep_end'.")
    if max_length is not None and max_length < 1:
        raise ValueError(f"max_length is {max_length}; it must be positive, or None to keep every token.")
    if input_ids.ndim != 2 or not input_ids.shape == attention_mask.shape == completion_mask.shape:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (input_ids, attention_mask, completion_mask))
        raise ValueError(f"The ids and their masks must share one shape [batch, length]; got {shapes}.")
    input_ids, attention_mask, completion_mask = to_device((input_ids.long(), attention_mask, completion_mask), "cpu")

    real = attention_mask.bool() & (input_ids != IGNORE_INDEX)
    if max_length is not None:
        rank = real.cumsum(1) if truncation_mode == "keep_start" else real.flip(1).cumsum(1).flip(1)
        real &= rank <= max_length
    lengths = real.sum(1)
    order = _flush_left(real)[:, : None if keep_width else max(1, int(lengths.max()))]
    rows = torch.arange(len(real))[:, None]

    real, input_ids = real[rows, order], input_ids[rows, order]
    completion_mask = completion_mask.bool()[rows, order] & real
    loss_mask = completion_mask.clone() if score_prompt is None else completion_mask | (real & score_prompt[:, None])
    loss_mask[:, 0] = False
    return Sequences(
        input_ids.masked_fill(input_ids == IGNORE_INDEX if keep_width else ~real, 0),
        real.long(),
        completion_mask,
        loss_mask,
        scored=loss_mask.flatten().nonzero()[:, 0],
        targets=input_ids[loss_mask],
        lengths=lengths.tolist(),
        scored_lengths=loss_mask.sum(1).tolist(),
        extras={key: item[rows, order] if key in _PER_TOKEN_INPUTS else item for key, item in (extras or {}).items()},
    )


def join_prompts(batch: Mapping[str, Tensor], max_length: int | None, truncation_mode: str) -> Sequences:
    """Sequences from a batch that holds prompts and completions apart, with the chosen half first."""
    if missing := [key for key in _JOINED_KEYS if key not in batch]:
        raise ValueError(f"The batch lacks {', '.join(missing)}.")
    prompts, prompt_mask, completions, completion_mask = (batch[key] for key in _JOINED_KEYS)
    if prompts.shape != prompt_mask.shape or completions.shape != completion_mask.shape:
        raise ValueError("Each attention mask in the batch must have the shape of its input ids.")
    if len(prompts) != len(completions) or len(prompts) % 2 or not len(prompts):
        raise ValueError(
            f"The batch has {len(prompts)} prompts and {len(completions)} completions. It needs one even number of "
            "both: the chosen half, then the rejected half."
        )
    extras = {key: item for key, item in batch.items() if key not in _JOINED_KEYS and not key.startswith("ref_")}
    return build_sequences(
        torch.cat([prompts, completions], 1),
        torch.cat([prompt_mask, completion_mask], 1),
        torch.cat([torch.zeros_like(prompt_mask), completion_mask], 1),
        max_length=max_length,
        truncation_mode=truncation_mode,
        extras=extras,
    )


def pad_to(rows: Tensor, width: int, value: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, width - rows.shape[1]), value=value)


def _flush_left(real: Tensor) -> Tensor:
    """For each row, the order of columns that puts its real tokens first. Closes gaps in the middle too."""
    return (~real).to(torch.uint8).argsort(dim=1, stable=True)
