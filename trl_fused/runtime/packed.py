"""Runs a model and its decoder layers on a packed row."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.batch import TokenTree
from trl_fused.compat.linears import Cast
from trl_fused.compat.patching import Patch, forward_name, patched
from trl_fused.compat.transformers import CheckpointFunction, attention_name, is_plain_checkpoint, no_checkpointing
from trl_fused.model.anatomy import Anatomy
from trl_fused.plan.memory import MemoryOptions
from trl_fused.runtime.layers.attention import Audit, packed_attention, packed_masks
from trl_fused.runtime.layers.compiler import LayerCompiler
from trl_fused.runtime.layers.kernels import fused_layer
from trl_fused.runtime.layers.offload import OffloadedTensors
from trl_fused.runtime.layers.outer import outer_kernels
from trl_fused.runtime.layers.recompute import recomputed
from trl_fused.runtime.mixers import Mixer
from trl_fused.runtime.progress import Progress


@dataclass(frozen=True)
class LayerOptions:
    """How the layers of one pass run."""

    memory: MemoryOptions = MemoryOptions()
    checkpoints: dict[nn.Module, CheckpointFunction] = field(default_factory=dict)  # the layers to recompute
    compiler: LayerCompiler | None = None
    adds_to_grad: bool = False
    captured: bool = False  # into a CUDA graph
    progress: Progress | None = None
    mixer: Mixer = Mixer()
    cast: Cast = Tensor.to


def run_packed(
    model: Callable[..., Any],
    anatomy: Anatomy,
    tree: TokenTree,
    options: LayerOptions,
    audit: Audit | None = None,
    router_logits: bool = False,
) -> Any:
    tree = tree if tree.tables else options.mixer.prepare(tree)
    if options.compiler is not None or options.captured:
        tree = replace(tree, segments=())  # Host data would be baked into the compiled code or the graph.
    if options.compiler is not None:
        options.compiler.begin_pass(tree)
    mixing = [*packed_attention(anatomy.configs), *options.mixer.patches(tree)]
    layers, patches = _Layers(anatomy, options, mixing), [*mixing, *no_checkpointing(anatomy.layers)]
    for layer in anatomy.layers:
        name = forward_name(layer)
        patches.append((layer, name, partial(layers.run, layer, getattr(layer, name))))
    # A model that gets no mask looks for packed sequences itself, which waits for the device. The mask's only other
    # use is to weigh tokens in a router's auxiliary loss, where a shared prompt counts as often as it is held.
    counted = router_logits or audit is not None and hasattr(anatomy.config, "output_router_logits")
    inputs: dict[str, Any] = {"attention_mask": tree.counts if counted else torch.ones_like(tree.input_ids)}
    inputs |= {"output_router_logits": True} if router_logits else {}
    masks = packed_masks(tree, attention_name(anatomy.config), audit)
    with masks, patched(patches), outer_kernels(anatomy, options.adds_to_grad):
        return model(input_ids=tree.input_ids, position_ids=tree.position_ids, use_cache=False, **inputs)


class _Layers:
    def __init__(self, anatomy: Anatomy, options: LayerOptions, mixing: list[Patch]) -> None:
        self._anatomy, self._options, self._mixing = anatomy, options, mixing
        self._offloads: list[OffloadedTensors] = []

    def run(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        options, memory = self._options, self._options.memory
        checkpoint, compiler = options.checkpoints.get(layer), options.compiler
        if options.progress is not None:
            options.progress.enter_layer(args[0] if args else None)
        # Inside the compiled graph, the backward pass recomputes only what it needs.
        inside = compiler is not None and is_plain_checkpoint(checkpoint)
        compiled = compiler is not None and compiler.accepts(layer, forward, args, kwargs, recompute=inside)
        if compiler is not None and compiled:
            forward, checkpoint = partial(compiler.run, forward, inside), None if inside else checkpoint
        else:
            parts, lean = self._anatomy.layer_parts[layer], checkpoint is not None
            forward = fused_layer(layer, forward, parts, options.adds_to_grad, lean, memory.tile_tokens, options.cast)
        if checkpoint is None:
            return forward(*args, **kwargs)
        patches = [*self._mixing, *no_checkpointing([layer])]

        def rerunnable(*inputs: Any) -> Any:
            # The backward pass comes after `run_packed` has undone its patches.
            with patched(patches):
                return forward(*inputs, **kwargs)

        before = self._offloads[-1] if self._offloads else None
        offload = OffloadedTensors(args[0].device, before) if len(self._offloads) < memory.offloaded else None
        output = recomputed(
            checkpoint, rerunnable, args, memory.keeps_attention and not compiled, offload, options.captured
        )
        # Its copy has had this layer's time to finish.
        if before is not None:
            before.release()
        self._offloads += [] if offload is None else [offload]
        return output
