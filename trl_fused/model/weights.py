"""Reads, writes and copies a model's weights, sharded or not."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast
from torch import Tensor, nn

from trl_fused.model.anatomy import Anatomy

# accelerate and TRL's trainers wrap `forward` in closures over the model, which a copy would go on calling.
_FORWARD_WRAPPERS = ("forward", "_original_forward", "_old_forward", "_hf_hook")


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(parameter, "full_tensor") or hasattr(parameter, "ds_id") for parameter in model.parameters())


def reference_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy of the first process's model, which isn't sharded, in evaluation mode. Every process must call this."""
    wrappers = {name: vars(model).pop(name) for name in _FORWARD_WRAPPERS if name in vars(model)}
    try:
        twin = copy.deepcopy(model)
    finally:
        vars(model).update(wrappers)
    if PartialState().num_processes > 1:
        # The policy gets the first process's weights when training starts. Until then the others may hold none.
        if any(parameter.is_meta for parameter in twin.parameters()):
            twin.to_empty(device="cpu")
        for _, tensor in (*twin.named_parameters(remove_duplicate=False), *twin.named_buffers(remove_duplicate=False)):
            tensor.data.copy_(broadcast(tensor.data.to(device).contiguous()))
    return twin.eval()


def read_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Whole copies on the CPU, one at a time; tied weights come once. Every process must call this."""
    for name, tensor in _distinct_tensors(model):
        with _gathered(tensor, None):
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            yield name, whole.detach().to("cpu", copy=True).contiguous()


@torch.no_grad()
def write_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Every process must call this, with the same weights."""
    for name, tensor in _distinct_tensors(model):
        value = weights[name]
        if hasattr(tensor, "full_tensor"):
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
        with _gathered(tensor, 0):
            tensor.copy_(value)


def fingerprint(model: nn.Module) -> str:
    """Changes with the model's weights and with its settings."""
    whole = Anatomy(model).model
    adapters = {name: config.to_dict() for name, config in getattr(whole, "peft_config", {}).items()}
    settings = json.dumps([whole.config.to_dict(), adapters], default=_plain)
    digest = hashlib.sha256(f"{settings} {whole.config._attn_implementation}".encode())
    for name, tensor in read_weights(model):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _distinct_tensors(model: nn.Module) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, tensor in Anatomy(model).model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def _gathered(tensor: Tensor, modifier_rank: int | None) -> AbstractContextManager[Any]:
    if not hasattr(tensor, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([tensor], modifier_rank=modifier_rank)
