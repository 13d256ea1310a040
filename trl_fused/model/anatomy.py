"""Finds the parts of a model that the fused path works on."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trl_fused.compat.devices import FLOATS
from trl_fused.compat.modules import whole_shape
from trl_fused.compat.patching import forward_name
from trl_fused.model.layer_parts import Candidates, find_candidates, may_be_norm


class Anatomy:
    def __init__(self, model: nn.Module) -> None:
        # Unwrapping takes milliseconds, even if there is nothing to take off.
        bare = isinstance(model, PreTrainedModel | PeftModel) and not hasattr(model, "_orig_mod")
        self.model: Any = model if bare else extract_model_from_parallel(model, keep_torch_compile=False)
        self.config: Any = cast(Any, self.model.config).get_text_config()

    @cached_property
    def modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    @cached_property
    def gives_rewards(self) -> bool:
        """Whether it is a sequence classifier, and not a language model."""
        bare = self.model.get_base_model() if self.is_peft else self.model
        return any(kind.__name__.endswith("ForSequenceClassification") for kind in type(bare).__mro__)

    @property
    def reward_pad(self) -> int | None:
        """The id that a reward model passes over at the end of a sequence. None for a language model."""
        if not self.gives_rewards:
            return None
        if self.model.config.num_labels != 1:
            raise ValueError(f"The model has {self.model.config.num_labels} labels. Load it with num_labels=1.")
        if getattr(getattr(self.model, "sequence_summary", None), "summary_type", None) == "last":
            raise ValueError("The model reads its reward at the end of the padding. Use another kind of model.")
        if self.config.pad_token_id is None:
            raise ValueError(
                "The reward model has no pad_token_id, which decides where it reads a reward. Set that of its config "
                "to the one that it was trained with, its tokenizer's."
            )
        return self.config.pad_token_id

    @cached_property
    def head(self) -> nn.Module | None:
        return getattr(self.model, "score", None) if self.gives_rewards else self.model.get_output_embeddings()

    @cached_property
    def projections(self) -> list[nn.Module]:
        """The `nn.Linear` layers behind the head, or none if it is more than that.

        PEFT's `modules_to_save` keeps several, and calls the active one.
        """
        head: Any = self.head
        wrapped = isinstance(head, ModulesToSaveWrapper)
        parts = [head.original_module, *head.modules_to_save.values()] if wrapped else [head]
        return parts if all(map(_is_plain_linear, parts)) else []

    @cached_property
    def layers(self) -> list[nn.Module]:
        """The decoder's."""
        return [module for module in self._outside_towers if isinstance(module, GradientCheckpointingLayer)]

    @cached_property
    def layer_parts(self) -> dict[nn.Module, Candidates]:
        return {layer: find_candidates(layer) for layer in self.layers}

    @cached_property
    def outer_parts(self) -> Candidates:
        """The norms beside the decoder's list of layers."""
        return Candidates(list(filter(may_be_norm, self._beside_layers)), [], [], [], [], set(), [])

    @cached_property
    def embeddings(self) -> list[nn.Module]:
        """Those beside the decoder's list of layers."""
        return [module for module in self._beside_layers if isinstance(module, nn.Embedding)]

    @cached_property
    def configs(self) -> list[Any]:
        """All but the vision tower's."""
        return _configs(self._outside_towers, self.config)

    @cached_property
    def towers(self) -> list[nn.Module]:
        """The outermost modules that were built from the vision config. PEFT's `modules_to_save` keeps several."""
        config = getattr(self.model.config, "vision_config", None)
        found = [each for each in self.model.modules() if config is not None and vars(each).get("config") is config]
        inner = {module for each in found for child in each.children() for module in child.modules()}
        return [each for each in found if each not in inner]

    @cached_property
    def tower_modules(self) -> list[nn.Module]:
        return [module for tower in self.towers for module in tower.modules()]

    @cached_property
    def tower_parts(self) -> dict[nn.Module, Candidates]:
        layers = (module for module in self.tower_modules if isinstance(module, GradientCheckpointingLayer))
        return {layer: find_candidates(layer) for layer in layers}

    @cached_property
    def tower_configs(self) -> list[Any]:
        return _configs(self.tower_modules)

    @property
    def trains_tower(self) -> bool:
        return any(parameter.requires_grad for tower in self.towers for parameter in tower.parameters())

    @cached_property
    def rope_index(self) -> Callable[..., Any] | None:
        """The model's own function for M-RoPE's position ids."""
        return next(
            (each.get_rope_index for each in self.model.modules() if hasattr(type(each), "get_rope_index")), None
        )

    @cached_property
    def _outside_towers(self) -> list[nn.Module]:
        inside = set(self.tower_modules)
        return [module for module in self.modules if module not in inside]

    @cached_property
    def _beside_layers(self) -> list[nn.Module]:
        layers = set(self.layers)
        lists = {each for each in self._outside_towers if not layers.isdisjoint(each.children())}
        decoders = (each for each in self._outside_towers if not lists.isdisjoint(each.children()))
        return [child for each in decoders for child in each.children()]

    @cached_property
    def input_size(self) -> int | None:
        try:
            return _size(self.model.get_input_embeddings(), "num_embeddings")
        except NotImplementedError:
            return None

    @cached_property
    def output_size(self) -> int | None:
        if self.gives_rewards:
            return None
        # A head that PEFT ties to a saved embedding gives its two sizes the wrong way round.
        if self.projections:
            return whole_shape(self.projections[-1].weight)[0]
        return _size(self.head, "out_features")

    @property
    def is_peft(self) -> bool:
        return isinstance(self.model, PeftModel)

    @property
    def is_split(self) -> bool:
        """Over several devices, by a `device_map`."""
        return len(set(getattr(self.model, "hf_device_map", {}).values())) > 1


def stops_of(generation_config: Any) -> list[int]:
    """Its end tokens, of which it may name none, one or several."""
    return [each for each in np.ravel(generation_config.eos_token_id).tolist() if each is not None]


def context_length(config: Any) -> int | None:
    """The most tokens that a model is made for, where its config says. Scaled RoPE goes beyond the trained length."""
    config = config.get_text_config()
    length, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if not isinstance(length, int) or length <= 0:
        return None
    scaled = (each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("factor"))
    reaches = (
        each["factor"] * (each.get("original_max_position_embeddings") or length)
        for each in scaled
        if each.get("rope_type") in ("yarn", "linear", "dynamic")
    )
    return int(max([length, *reaches]))


def _configs(modules: list[nn.Module], *first: Any) -> list[Any]:
    found = [*first, *(vars(module).get("config") for module in modules)]
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def _size(module: nn.Module | None, name: str) -> int | None:
    """Not all of PEFT's wrappers pass the sizes of their layer on."""
    return next((vars(each)[name] for each in (module.modules() if module else ()) if name in vars(each)), None)


def _is_plain_linear(module: Any) -> bool:
    forward = getattr(getattr(module, forward_name(module)), "__func__", None) if module is not None else None
    return (
        forward is nn.Linear.forward
        and type(module.weight).__name__ in ("Parameter", "Tensor", "DTensor")
        and module.weight.dtype in FLOATS
    )
