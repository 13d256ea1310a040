"""Everything about a model, other than the values of its weights, that a plan rests on."""

from typing import Any

from torch import nn

from trl_fused.compat.modules import hooks_of
from trl_fused.model.anatomy import Anatomy

_PLAIN = (bool, int, float, str, type(None))
# What the training loop sets for itself, and what doesn't change a forward pass.
_IGNORED = frozenset(
    "training gradient_checkpointing use_cache pad_token_id bos_token_id eos_token_id _is_hf_initialized "
    "_is_accelerate_prepared _output_capturing_hooks_installed "
    "_hf_peft_config_loaded ds_grads_remaining applied_pre_backward_ref_cnt "
    "architectures transformers_version dtype".split()
)


def signature(model: nn.Module, with_modes: bool, with_weights: bool = True) -> list[Any]:
    """Equal signatures can share a plan. Sharded weights change their type and shape with every pass."""
    anatomy = Anatomy(model)
    found: list[Any] = [_settings(config) for config in (*anatomy.configs, *anatomy.tower_configs)]
    for module in anatomy.model.modules():
        # accelerate wraps the outermost forward in autocast.
        forward = None if module is anatomy.model else id(vars(module).get("forward"))
        # transformers hooks modules to collect their outputs and to make embeddings differentiable.
        hooks = [id(hook) for hook in hooks_of(module) if not _home(hook).startswith("transformers.")]
        weights = [
            (type(each), each.shape, each.dtype, each.device, each.requires_grad)
            for each in (module.parameters(recurse=False) if with_weights else ())
        ]
        found.append(
            (id(module), type(module), with_modes and module.training, forward, hooks, weights, _settings(module))
        )
    return found


def _home(function: Any) -> str:
    return getattr(function, "__module__", None) or ""


def _settings(owner: object) -> list[tuple[str, Any]]:
    """Its plain attributes, such as a dropout rate, and its lists and dicts of those, such as adapters' scales."""
    found = []
    for name, value in vars(owner).items():
        if name in _IGNORED:
            continue
        if isinstance(value, _PLAIN):
            found.append((name, value))
        elif type(value) in (list, dict) and value:
            items = value.values() if isinstance(value, dict) else value
            if all(isinstance(item, _PLAIN) for item in items):
                found.append((name, value.copy()))
    return found
