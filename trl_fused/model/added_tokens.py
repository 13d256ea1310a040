"""A model's rows for the tokens that were added to its vocabulary. `resize_token_embeddings` draws them at random."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trl_fused.compat.modules import whole_shape
from trl_fused.model.anatomy import Anatomy
from trl_fused.model.weights import named_tensors, read_weight, whole, write_weight

_MOST = 4096


def read_added_rows(model: nn.Module, processor: Any) -> dict[str, Tensor]:
    """Copies on the CPU. Every process must call this."""
    size, rows = Anatomy(model).config.vocab_size, {}
    count = min(_MOST, size - getattr(getattr(processor, "tokenizer", processor), "vocab_size", 0))
    for name, tensor in named_tensors(model) if count > 0 else ():
        if whole_shape(tensor)[:1] == (size,):
            with whole(tensor) as values:
                rows[name] = values[-count:].detach().to("cpu", copy=True).contiguous()
    return rows


def exchange_last_rows(model: nn.Module, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Writes those that fit, and returns what they replace. Every process must call this."""
    before = {}
    for name, tensor in named_tensors(model):
        shape = whole_shape(tensor)
        if name in rows and rows[name].shape[1:] == shape[1:] and (count := len(rows[name])) <= shape[0]:
            changed = read_weight(tensor)
            before[name], changed[-count:] = changed[-count:].clone(), rows[name]
            write_weight(tensor, changed)
    return before
