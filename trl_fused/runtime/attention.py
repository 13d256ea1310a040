"""Attention over a packed row.

The layout reaches each layer as its attention mask, which every model hands down, and not as a keyword argument,
which some drop. The mask also says what window the layer has, where the arguments may not.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from trl_fused.batch import PackedRow
from trl_fused.compat.patching import replaced
from trl_fused.runtime.flash import fits_flash, flash_attention

_NAME = "trl_fused_packed"
# Arguments that models pass down to attention and that don't change its result.
_INERT = frozenset(
    "cache_position encoder_hidden_states is_causal labels logits_to_keep output_attentions output_hidden_states "
    "output_router_logits position_embeddings position_ids return_dict use_cache".split()
)


class Unpackable(Exception):
    """The model asks of attention something that the packed layout doesn't give."""


class Audit:
    """What the start-up check learns of a model's attention. Not a dataclass, which FSDP would hand down as a copy."""

    calls = 0
    by_segment = False  # some layer can't use flash attention


@dataclass(frozen=True)
class PackedMask:
    row: PackedRow
    window: int | None
    implementation: str  # the model's own
    audit: Audit | None
    regular: bool = True  # causal within the window; models also build masks that no layer uses


_CURRENT: ContextVar[PackedMask] = ContextVar("packed_mask")


@contextmanager
def packed_attention(configs: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(replaced(config, "_attn_implementation_internal", _NAME))
        yield


@contextmanager
def packed_masks(row: PackedRow, implementation: str, audit: Audit | None) -> Iterator[None]:
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _make_mask)
    token = _CURRENT.set(PackedMask(row, None, implementation, audit))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def _make_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> PackedMask:
    mask, regular = _CURRENT.get(), True
    if mask.audit is not None:
        # The pattern is probed far beyond the start-up batch, where windows and chunks first show.
        reach = local_size or 2**16
        queries = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach + 1])[:, None]
        keys, zero = torch.arange(2 * reach + 3)[None], torch.tensor(0)
        expected = (keys <= queries) & (queries - keys < (local_size or keys.numel()))
        try:
            regular = torch.equal(mask_function(zero, zero, queries, keys).cpu().expand_as(expected), expected)
        except (IndexError, RuntimeError):
            regular = False  # It looks positions up in this batch's own tensors.
    return PackedMask(mask.row, local_size, mask.implementation, mask.audit, regular)


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, T, D]
    key: Tensor,  # [1, key heads, T, D]
    value: Tensor,
    attention_mask: PackedMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    if not isinstance(mask, PackedMask):
        raise Unpackable("it builds attention masks of its own")
    if dropout:
        raise Unpackable("it has attention dropout")
    if mask.implementation == "sdpa":
        softcap = None  # The model's own SDPA attention doesn't apply it.
    dtype = query.dtype
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
    query, key, value = (part.squeeze(0).transpose(0, 1).to(dtype) for part in (query, key, value))
    flash = softcap is None and fits_flash(query, value)
    if mask.audit is not None:
        if not mask.regular:
            raise Unpackable("its attention pattern is neither causal nor a sliding window")
        if unknown := sorted(name for name, item in others.items() if item is not None and name not in _INERT):
            raise Unpackable(f"its attention takes {', '.join(unknown)}")
        if not len(query) == len(key) == mask.row.input_ids.shape[1]:
            raise Unpackable("its attention adds or merges tokens")
        if "flash" in mask.implementation and sliding_window != mask.window:
            raise Unpackable("its masks and its flash attention disagree on the sliding window")
        mask.audit.calls += 1
        mask.audit.by_segment |= not flash
    if flash:
        return flash_attention(query, key, value, mask.row, mask.window, scaling)[None], None
    return _by_segment(query, key, value, mask.row, mask.window, scaling, softcap)[None], None


def _by_segment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    row: PackedRow,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    key, value = (part.index_select(0, row.key_tokens) for part in (key, value))
    # One split and not many slices: each slice's backward pass would fill a whole row with zeros.
    key_lengths = [*row.key_lengths, len(key) - sum(row.key_lengths)]
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    outputs = []
    for segment in zip(query.split(row.query_lengths), key.split(key_lengths), value.split(key_lengths), strict=False):
        q, k, v = (part.transpose(0, 1)[None] for part in segment)
        queries, keys = q.shape[2], k.shape[2]
        if queries == 0:
            continue
        visible = None
        if queries < keys or (window or keys) < keys or softcap is not None:
            visible = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            visible = visible if window is None else visible.triu(keys - queries - window + 1)
        if softcap is None:
            out = nn.functional.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, scale=scale)
        else:
            assert visible is not None
            logits = softcap * torch.tanh(q @ k.mT * ((scale or q.shape[-1] ** -0.5) / softcap))
            out = torch.where(visible, logits, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        outputs.append(out.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)
