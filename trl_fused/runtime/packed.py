"""Runs a model and its decoder layers on a packed row."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trl_fused.batch import PackedRow
from trl_fused.compat.patching import forward_name, replaced, replaced_forward
from trl_fused.model.anatomy import Anatomy
from trl_fused.runtime.attention import Audit, packed_attention, packed_masks
from trl_fused.runtime.compiler import LayerCompiler
from trl_fused.runtime.layer_kernels import layer_kernels


def run_packed(
    model: nn.Module,
    anatomy: Anatomy,
    row: PackedRow,
    *,
    compiler: LayerCompiler | None = None,
    audit: Audit | None = None,
    router_logits: bool = False,
) -> Any:
    # A model that gets no mask looks for packed sequences itself, which waits for the device. The mask's only other
    # use is to weigh tokens in a router's auxiliary loss, where a shared prompt counts twice.
    mask = row.counts if router_logits else torch.ones_like(row.input_ids)
    options = {"output_router_logits": True} if router_logits else {}
    with ExitStack() as stack:
        stack.enter_context(packed_masks(row, str(anatomy.config._attn_implementation), audit))
        stack.enter_context(packed_attention(anatomy.configs))
        for layer in anatomy.layers:
            forward = getattr(layer, forward_name(layer))
            stack.enter_context(
                replaced_forward(layer, partial(_run_layer, layer, forward, anatomy, compiler, _saver(layer)))
            )
            stack.enter_context(replaced(layer, "gradient_checkpointing", False))
        return model(
            input_ids=row.input_ids, position_ids=row.position_ids, attention_mask=mask, use_cache=False, **options
        )


def _saver(layer: Any) -> Any:
    """The layer's checkpointing function, if this pass uses it."""
    active = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    return layer._gradient_checkpointing_func if active else None


def _run_layer(
    layer: nn.Module,
    forward: Callable[..., Any],
    anatomy: Anatomy,
    compiler: LayerCompiler | None,
    saver: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Checkpoints the layer here, since its recomputation must find packed attention after `run_packed` has ended."""
    # Inside the compiled graph, the backward pass recomputes only what it needs.
    inside = isinstance(saver, partial) and saver.func is checkpoint and saver.keywords == {"use_reentrant": False}
    if compiler is not None and compiler.accepts(layer, forward, args, kwargs, recompute=inside):
        forward, saver = partial(compiler.run, forward, inside), None if inside else saver
    else:
        forward = layer_kernels(anatomy.layer_parts[layer])(forward)
    if saver is None:
        return forward(*args, **kwargs)

    def rerunnable(*inputs: Any) -> Any:
        with packed_attention(anatomy.configs), replaced(layer, "gradient_checkpointing", False):
            return forward(*inputs, **kwargs)

    # A model that is packed draws no random numbers, and a CUDA graph couldn't save their state.
    return saver(rerunnable, *args, preserve_rng_state=False)
