"""Reads, writes and copies a model's weights, sharded or not."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from trl_fused.compat.modules import forward_unwrapped, is_shard, tensor_tables
from trl_fused.compat.transformers import attention_name
from trl_fused.model.anatomy import Anatomy


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_shard, model.parameters()))


def reference_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy of the first process's model, which isn't sharded, in evaluation mode. Every process must call this."""
    with forward_unwrapped(model):
        twin = copy.deepcopy(model)
    if PartialState().num_processes > 1:
        # The policy gets the first process's weights when training starts. Until then the others may hold none.
        if any(parameter.is_meta for parameter in twin.parameters()):
            twin.to_empty(device="cpu")
        for _, tensor in (*twin.named_parameters(remove_duplicate=False), *twin.named_buffers(remove_duplicate=False)):
            tensor.data.copy_(broadcast(tensor.data.to(device).contiguous()))
    return twin.eval()


def read_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Whole copies on the CPU, one at a time; tied weights come once. Every process must call this."""
    return ((name, read_weight(tensor)) for name, tensor in named_tensors(model))


def read_weight(tensor: Any) -> Tensor:
    with whole(tensor) as values:
        return values.detach().to("cpu", copy=True).contiguous()


@contextmanager
def whole(tensor: Any) -> Iterator[Tensor]:
    """Every process must call this."""
    with _gathered(tensor, None):
        yield tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def write_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Every process must call this, with the same weights."""
    for name, tensor in named_tensors(model):
        write_weight(tensor, weights[name])


def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """One tensor at a time, so that no process holds a whole model. Every process must call this."""
    tensors = dict(named_tensors(source))
    for name, tensor in named_tensors(target):
        write_weight(tensor, read_weight(tensors[name]))


@torch.no_grad()
def write_weight(tensor: Any, value: Tensor) -> None:
    if hasattr(tensor, "full_tensor"):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
    with _gathered(tensor, 0):
        tensor.copy_(value)


def following(model: nn.Module, wanted: Callable[[str, Tensor], bool]) -> Callable[[], list[Tensor]]:
    """Gives whatever stands in the places of the parameters and buffers that are `wanted`, by their path and value.

    `load_state_dict(assign=True)`, merging into quantized weights and FSDP all put new tensors there.
    """
    places = {
        each: (table, name)
        for path, module in model.named_modules()
        for table in tensor_tables(module)
        for name, each in table.items()
        if each is not None and wanted(f"{path}.{name}", each)
    }
    held = list(places.values())
    return lambda: [table[name] for table, name in held if table.get(name) is not None]


def weights_digest(model: nn.Module, without_adapters: bool = False) -> str:
    """Changes with the model's weights and with its settings. `without_adapters`, only with those of its base."""
    inner = Anatomy(model).model
    adapters = {name: config.to_dict() for name, config in getattr(inner, "peft_config", {}).items()}
    skipped, adapters = (set(adapters), {}) if without_adapters else (set(), adapters)
    settings = json.dumps([inner.config.to_dict(), adapters], default=_plain)
    digest = hashlib.sha256(f"{settings} {attention_name(inner.config)}".encode())
    for module in inner.modules():
        if isinstance(module, BaseTunerLayer) and not without_adapters:
            state = module.active_adapters, module.disable_adapters, getattr(module, "scaling", None)
            digest.update(repr(state).encode())
    saved = inner.state_dict().keys()
    buffers = ((name, each) for name, each in inner.named_buffers() if name not in saved and not each.is_meta)
    unsaved = ((name, each.cpu().contiguous()) for name, each in buffers)
    for name, tensor in chain(read_weights(model), unsaved):
        if not skipped.isdisjoint(name.split(".")):
            continue
        if without_adapters:
            name = name.replace(".base_layer", "").replace(".original_module", "")
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def have_equal_weights(model: nn.Module, other: nn.Module) -> bool:
    """Every process must call this."""
    tensors = dict(named_tensors(other))

    def is_equal(name: str, tensor: Tensor) -> bool:
        with whole(tensor) as own, whole(tensors[name]) as others:
            return own.shape == others.shape and bool((own == others.to(own.device)).all())

    return all(name in tensors and is_equal(name, tensor) for name, tensor in named_tensors(model))


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Any]]:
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
