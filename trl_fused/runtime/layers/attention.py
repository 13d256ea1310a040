"""Attention over a packed row.

The tree reaches each layer as its attention mask, which every model hands down, and not as a keyword argument, which
some drop. The mask also says what window the layer has, where the arguments may not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from trl_fused.batch import TokenTree
from trl_fused.batch.paths import leaf_sequences
from trl_fused.compat.patching import Patch
from trl_fused.compat.transformers import attention_patches
from trl_fused.kernels.attention import Visibility, attend, has_kernel, visibility
from trl_fused.kernels.layer import without_kernels
from trl_fused.runtime.layers import batched
from trl_fused.runtime.layers.both_ways import attend_both_ways
from trl_fused.runtime.layers.recompute import attention_record

_NAME = "trl_fused_packed"
_ROUNDING = 0.01
# Arguments that models pass down to attention and that don't change its result.
_INERT = frozenset(
    "cache_position encoder_hidden_states is_causal labels logits_to_keep output_attentions output_hidden_states "
    "output_router_logits position_embeddings position_ids return_dict use_cache".split()
)


class Obstacle(Exception):
    """The check's reason why a shortcut would be wrong for a model."""


class Audit:
    """What the check learns of a model's attention. Not a dataclass, which FSDP would hand down as a copy."""

    calls = 0
    lacks_kernel = False
    needs_segments = False  # which a graph doesn't have
    output_bytes = 0  # of all calls
    uneven = False  # whether queries or keys differ between the places of the row


@dataclass(frozen=True)
class PackedMask:
    tree: TokenTree
    visibility: Visibility
    implementation: str  # the model's own
    audit: Audit | None
    regular: bool  # causal within the window; models also build masks that no layer uses

    @cached_property
    def sequences(self) -> tuple[Tensor, ...]:
        return leaf_sequences(self.tree, batched.MOST_TOKENS)

    @cached_property
    def in_row(self) -> Callable[[torch.dtype], Tensor]:
        return cache(partial(batched.row_mask, self.visibility))


_CURRENT: ContextVar[tuple[TokenTree, str, Audit | None]] = ContextVar("packed_pass")


def packed_attention(configs: list[Any]) -> list[Patch]:
    return attention_patches(configs, _NAME)


@contextmanager
def packed_masks(tree: TokenTree, implementation: str, audit: Audit | None) -> Iterator[None]:
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _make_mask)
    token = _CURRENT.set((tree, implementation, audit))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def _make_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> PackedMask:
    tree, implementation, audit = _CURRENT.get()
    # A window of 0 is for a mask that no layer uses.
    visible = visibility(tree.ends, tree.position_ids[0], local_size or None, tree.segments)
    return PackedMask(tree, visible, implementation, audit, audit is None or _is_regular(mask_function, local_size))


def _is_regular(mask_function: Callable[..., Tensor], window: int | None) -> bool:
    """Probes the pattern far beyond the check's batch, where windows and chunks first show."""
    reach = window or 2**16
    queries = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach + 1])[:, None]
    keys, zero = torch.arange(2 * reach + 3)[None], torch.tensor(0)
    expected = (keys <= queries) & (queries - keys < (window or keys.numel()))
    try:
        return torch.equal(mask_function(zero, zero, queries, keys).cpu().expand_as(expected), expected)
    except (IndexError, RuntimeError):
        return False  # It looks positions up in this batch's own tensors.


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
    s_aux: Tensor | None = None,  # [heads] attention sinks
    **others: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    if not isinstance(mask, PackedMask):
        raise Obstacle("it builds attention masks of its own")
    if dropout:
        raise Obstacle("it has attention dropout")
    if mask.implementation == "sdpa":
        softcap = None  # The model's own SDPA attention doesn't apply it.
    dtype = query.dtype
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
    query, key, value = (part.squeeze(0).transpose(0, 1).to(dtype) for part in (query, key, value))
    takes_sdpa = (
        softcap is None and s_aux is None and not torch.compiler.is_compiling() and _takes_batches(query, value)
    )
    if mask.audit is not None:
        _audit(mask, mask.audit, query, key, value, sliding_window, others)
        in_row = takes_sdpa and batched.can_attend_in_row(query, key, value)
        mask.audit.needs_segments |= not (in_row or has_kernel(query, value))
        # The check's NaN is to show leaks outside attention. Here, a weight of 0 would spread it within a tile.
        key, value = key.nan_to_num(), value.nan_to_num()
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    record = None if torch.compiler.is_compiling() else attention_record()
    if takes_sdpa and mask.tree.segments:
        out = batched.attend_in_batches(query, key, value, mask.sequences, mask.visibility.window, scale)
    elif takes_sdpa:
        out = batched.attend_in_row(query, key, value, mask.in_row(dtype), scale)
    else:
        known = record.recall() if record else None
        out, lse = attend(query, key, value, mask.visibility, scale, softcap, s_aux, known)
        if record:
            record.note(out, lse)
    if mask.tree.both_ways:
        if softcap is not None or s_aux is not None:
            raise Obstacle("it attends both ways within an image, with a soft cap or sinks")
        out = attend_both_ways(out, query, key, value, mask.tree.both_ways, mask.visibility.window, scale)
    return out[None], None


def _takes_batches(query: Tensor, value: Tensor) -> bool:
    return without_kernels.suits(query.device) and not has_kernel(query, value)


def _audit(
    mask: PackedMask,
    audit: Audit,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sliding_window: int | None,
    others: dict[str, Any],
) -> None:
    if not mask.regular:
        raise Obstacle("its attention pattern is neither causal nor a sliding window")
    if unknown := sorted(name for name, item in others.items() if item is not None and name not in _INERT):
        raise Obstacle(f"its attention takes {', '.join(unknown)}")
    if not len(query) == len(key) == len(mask.tree):
        raise Obstacle("its attention adds or merges tokens")
    if "flash" in mask.implementation and sliding_window != mask.visibility.window:
        raise Obstacle("its masks and its flash attention disagree on the sliding window")
    audit.calls += 1
    for part in (query.float(), key.float()):
        audit.uneven |= bool((part - part[:1]).norm() > _ROUNDING * part.norm())
    audit.lacks_kernel |= not has_kernel(query, value)
    audit.output_bytes += query.shape[1] * (value.shape[-1] * value.itemsize + 4)
