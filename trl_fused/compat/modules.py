"""The private state of torch's modules and parameters."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Place = tuple[dict[str, Any], str]  # of a parameter: its module's table, and its name
_FORWARD_WRAPPERS = ("forward", "_original_forward", "_old_forward", "_hf_hook")
WEIGHTS_TABLE = "_parameters"
# A module's dicts that no pass reads, or that only describe the entries of others.
UNUSED_TABLES = frozenset(
    name for name in vars(nn.Module()) if any(word in name for word in ("state_dict", "with_kwargs", "always_called"))
)


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def global_hook_tables() -> tuple[dict[int, Any], ...]:
    """The hooks that every module calls."""
    home = nn.modules.module
    forward = home._global_forward_pre_hooks, home._global_forward_hooks
    return *forward, home._global_backward_pre_hooks, home._global_backward_hooks


def step_hooks(optimizer: Any) -> list[Any]:
    home = sys.modules["torch.optim.optimizer"]
    tables = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    tables += [home._global_optimizer_pre_hooks, home._global_optimizer_post_hooks]
    return [hook for table in tables for hook in table.values()]


def home_of(function: Any) -> str:
    """The Python module that defines it."""
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def places_of(modules: Iterable[nn.Module]) -> list[Place]:
    """Of the modules' own parameters."""
    tables = (module._parameters for module in modules)
    return [(table, name) for table in tables for name, each in table.items() if each is not None]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def edits_of(tensor: Tensor) -> int:
    """Counts writes in place, other than those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_shard(tensor: Tensor) -> bool:
    """Under FSDP2 or ZeRO 3."""
    return hasattr(tensor, "full_tensor") or hasattr(tensor, "ds_id")


def local_part(tensor: Any) -> Tensor:
    """What this process holds of a parameter."""
    return tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)


def plain_parts(tensor: Any) -> Iterator[Tensor]:
    """The ordinary tensors that hold what this process has of a weight, which may be sharded or quantized."""
    if hasattr(tensor, "__tensor_flatten__"):
        for part in (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]):
            yield from plain_parts(part) if isinstance(part, Tensor) else ()
        return
    scales = getattr(getattr(tensor, "quant_state", None), "absmax", None), getattr(tensor, "SCB", None)
    for part in (getattr(tensor, "ds_tensor", tensor), *scales):
        # FSDP frees a gathered weight's storage, and keeps its shape.
        if part is not None and part.layout == torch.strided and part.data_ptr():
            yield part


def four_bit_weights(model: nn.Module) -> list[Tensor]:
    """Those of bitsandbytes, until FSDP2 replaces them. Their bytes may be stored in any dtype."""
    return [each for each in model.parameters() if type(each).__name__ == "Params4bit"]


def whole_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


@contextmanager
def trained_parameters_swapped(
    model: nn.Module, data_for: Callable[[Tensor], Tensor] = Tensor.detach
) -> Iterator[dict[Tensor, nn.Parameter]]:
    """Gives each trained parameter a twin, with no gradient and no hooks, that the model uses in its place."""
    slots = [(table, name, table[name]) for table, name in places_of(model.modules()) if table[name].requires_grad]
    twins: dict[Tensor, nn.Parameter] = {
        parameter: nn.Parameter(data_for(parameter)) for parameter in dict.fromkeys(slot[2] for slot in slots)
    }
    try:
        for parameters, name, parameter in slots:
            parameters[name] = twins[parameter]
        yield twins
    finally:
        for parameters, name, parameter in slots:
            parameters[name] = parameter


@contextmanager
def contents_swapped(twins: dict[Tensor, Tensor]) -> Iterator[None]:
    """Each Python object stands for the other's tensor. The public `swap_tensors` would spoil DDP's hooks for good."""
    with ExitStack() as stack:
        for pair in twins.items():
            torch._C._swap_tensor_impl(*pair)
            stack.callback(torch._C._swap_tensor_impl, *pair)
        yield


@contextmanager
def forward_unwrapped(model: nn.Module) -> Iterator[None]:
    """accelerate and TRL's trainers wrap `forward` in closures over the model, which a copy would go on calling."""
    wrappers = {name: vars(model).pop(name) for name in _FORWARD_WRAPPERS if name in vars(model)}
    try:
        yield
    finally:
        vars(model).update(wrappers)
