"""Finds the parts of a model that the fused path works on."""

from functools import cached_property
from typing import Any

from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from trl_fused.compat.devices import FLOATS
from trl_fused.compat.patching import forward_name
from trl_fused.model.layer_parts import Candidates, find_candidates


class Anatomy:
    def __init__(self, model: nn.Module) -> None:
        self.model: Any = extract_model_from_parallel(model, keep_torch_compile=False)
        self.config = self.model.config.get_text_config()

    @cached_property
    def head(self) -> nn.Module | None:
        return self.model.get_output_embeddings()

    @cached_property
    def projections(self) -> list[nn.Module]:
        """The plain linear layers of which the head calls one. Empty if the head is more than that."""
        head: Any = self.head
        wrapped = isinstance(head, ModulesToSaveWrapper)
        parts = [head.original_module, *head.modules_to_save.values()] if wrapped else [head]
        return parts if all(map(_is_plain_linear, parts)) else []

    @cached_property
    def layers(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    @cached_property
    def layer_parts(self) -> dict[nn.Module, Candidates]:
        return {layer: find_candidates(layer) for layer in self.layers}

    @cached_property
    def configs(self) -> list[Any]:
        found = [self.config, *(vars(module).get("config") for module in self.model.modules())]
        return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())

    @property
    def input_size(self) -> int | None:
        try:
            return getattr(self.model.get_input_embeddings(), "num_embeddings", None)
        except NotImplementedError:
            return None

    @property
    def output_size(self) -> int | None:
        return getattr(self.head, "out_features", None)

    @property
    def is_peft(self) -> bool:
        return isinstance(self.model, PeftModel)

    @property
    def has_virtual_tokens(self) -> bool:
        return any(config.is_prompt_learning for config in getattr(self.model, "peft_config", {}).values())

    @property
    def has_experts(self) -> bool:
        return any(name.endswith("experts") for name, _ in self.model.named_modules())


def _is_plain_linear(module: Any) -> bool:
    forward = getattr(getattr(module, forward_name(module)), "__func__", None) if module is not None else None
    return (
        forward is nn.Linear.forward
        and type(module.weight).__name__ in ("Parameter", "Tensor", "DTensor")
        and module.weight.dtype in FLOATS
    )
