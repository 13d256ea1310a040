"""The private state of torch's modules and parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_FORWARD_WRAPPERS = ("forward", "_original_forward", "_old_forward", "_hf_hook")


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for kind in kinds for hook in kind.values()]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def edits_of(tensor: Tensor) -> int:
    """Counts writes in place, other than those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def is_shard(tensor: Tensor) -> bool:
    """Under FSDP2 or ZeRO 3."""
    return hasattr(tensor, "full_tensor") or hasattr(tensor, "ds_id")


def local_part(tensor: Any) -> Tensor:
    """What this process holds of a parameter."""
    return tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)


def whole_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


@contextmanager
def trained_parameters_swapped(
    model: nn.Module, data_for: Callable[[Tensor], Tensor] = Tensor.detach
) -> Iterator[dict[Tensor, nn.Parameter]]:
    """Gives each trained parameter a twin, with no gradient and no hooks, that the model uses in its place."""
    slots = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter.requires_grad
    ]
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
def forward_unwrapped(model: nn.Module) -> Iterator[None]:
    """accelerate and TRL's trainers wrap `forward` in closures over the model, which a copy would go on calling."""
    wrappers = {name: vars(model).pop(name) for name in _FORWARD_WRAPPERS if name in vars(model)}
    try:
        yield
    finally:
        vars(model).update(wrappers)
