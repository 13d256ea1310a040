"""The private names of transformers' models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations import deepspeed

from trl_fused.compat.patching import Patch, patched

CheckpointFunction = Callable[..., Any]
PLAIN_CHECKPOINT = partial(checkpoint, use_reentrant=False)


def attention_name(config: Any) -> str:
    return str(config._attn_implementation)


def attention_patches(configs: Iterable[Any], name: str) -> list[Patch]:
    return [(config, "_attn_implementation_internal", name) for config in configs]


def without_zero3() -> AbstractContextManager[None]:
    """Models are built whole meanwhile. A config for ZeRO 3 would have each sharded as it is built."""
    return patched([(deepspeed, "_hf_deepspeed_config_weak_ref", None)])


def converts_on_saving(model: Any) -> bool:
    """Whether `save_pretrained` renames, splits or transposes any weight."""
    own = {name: each.to("meta") for name, each in model.state_dict().items() if isinstance(each, Tensor)}
    saved = revert_weight_conversion(model, dict(own))
    return any(saved.get(name) is not each for name, each in own.items())


def may_recompute(model: nn.Module) -> bool:
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def recomputes_reentrantly(model: nn.Module) -> bool:
    functions = (checkpoint_function(each) for each in model.modules() if vars(each).get("gradient_checkpointing"))
    return any(getattr(function, "keywords", {}).get("use_reentrant") for function in functions)


def checkpoint_function(layer: Any) -> CheckpointFunction | None:
    """What the layer would recompute itself with in training, if the user has allowed that."""
    return layer._gradient_checkpointing_func if layer.gradient_checkpointing else None


def is_plain_checkpoint(function: CheckpointFunction | None) -> bool:
    return isinstance(function, partial) and (function.func, function.keywords) == (
        checkpoint,
        {"use_reentrant": False},
    )


def no_checkpointing(layers: Iterable[nn.Module]) -> list[Patch]:
    return [(layer, "gradient_checkpointing", False) for layer in layers]


@contextmanager
def plain_checkpointing(layers: Sequence[nn.Module]) -> Iterator[None]:
    """As if the user had enabled gradient checkpointing for these layers, which the trainer does only later."""
    name = "_gradient_checkpointing_func"
    fresh = [layer for layer in layers if not hasattr(layer, name)]
    for layer in fresh:
        vars(layer)[name] = None
    try:
        changes = (("gradient_checkpointing", True), (name, PLAIN_CHECKPOINT))
        with patched((layer, key, value) for layer in layers for key, value in changes):
            yield
    finally:
        for layer in fresh:
            del vars(layer)[name]
