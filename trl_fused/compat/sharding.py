"""The private state of FSDP2 and DeepSpeed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.compat.modules import home_of, hook_tables
from trl_fused.compat.patching import Patch

ENGINES = ("torch.distributed.fsdp.", "deepspeed.")


def fsdp_state(module: Any) -> Any:
    """None unless FSDP2 was applied to this module. Modules that are gathered together have the same."""
    return module._get_fsdp_state() if hasattr(type(module), "reshard") else None


def gathered_dtypes(model: nn.Module) -> set[torch.dtype | None]:
    """What FSDP2's units compute in. None stands for the shards' own dtype."""
    return {state._mp_policy.param_dtype for state in filter(None, map(fsdp_state, model.modules()))}


def gradient_itemsize(model: nn.Module) -> int | None:
    """Of the whole gradients that FSDP2 holds until it reduces them, if it isn't the shards'."""
    policy = fsdp_state(model)._mp_policy
    dtype = policy.reduce_dtype or policy.param_dtype
    return None if dtype is None else dtype.itemsize


def all_gather(whole: Tensor, own: Tensor, group: Any) -> None:
    """torch 2.13 has a new name for it, and warns of the old one."""
    getattr(torch.distributed, "all_gather_single", torch.distributed.all_gather_into_tensor)(whole, own, group)


def overflow_found_at_once(optimizer: Any) -> list[Patch]:
    """ZeRO 1 and 2 take some ten launches for each gradient, and a small model's step then waits for the host."""

    def has_overflow() -> Tensor:
        groups = (optimizer.averaged_gradients[index] for index in range(len(optimizer.bit16_groups)))
        grads = [each for group in groups for each in group if each is not None]
        return ~torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).isfinite().all(0, keepdim=True)

    name = "has_overflow_partitioned_grads_serial"
    return [(optimizer, name, has_overflow)] * all(hasattr(optimizer, each) for each in (name, "bit16_groups"))


def engine_hook_tables(model: nn.Module) -> list[dict[int, Any]]:
    tables = (table for module in model.modules() for table in hook_tables(module))
    return [table for table in tables if any(map(_is_engines, table.values()))]


def without_engine_hooks(tables: Iterable[dict[int, Any]]) -> AbstractContextManager[None]:
    return _without_hooks(tables, _is_engines)


def with_only_engine_hooks(tables: Iterable[dict[int, Any]]) -> AbstractContextManager[None]:
    return _without_hooks(tables, lambda hook: not _is_engines(hook))


@contextmanager
def _without_hooks(tables: Iterable[dict[int, Any]], is_meant: Callable[[Any], bool]) -> Iterator[None]:
    """The tables stay the same objects, as transformers adds hooks of its own within a pass."""
    before = [(table, dict(table)) for table in tables]
    for table, hooks in before:
        for key in [key for key, hook in hooks.items() if is_meant(hook)]:
            del table[key]
    try:
        yield
    finally:
        for table, hooks in before:
            now = {key: hook for key, hook in hooks.items() if key in table or is_meant(hook)} | table
            table.clear()
            table.update(now)


@contextmanager
def in_whole_shapes(twins: dict[Tensor, Tensor]) -> Iterator[None]:
    """ZeRO 3 leaves a parameter empty, and autograd gives it only a gradient of its own shape."""
    emptied = [(each, each.data) for each, twin in twins.items() if each.shape != twin.shape]
    for parameter, _ in emptied:
        parameter.data = twins[parameter].data
    try:
        yield
    finally:
        for parameter, empty in emptied:
            parameter.data = empty


def let_go_of(parameters: Iterable[Tensor]) -> None:
    """Between passes. After an engine that precomputed, ZeRO 3 takes some for in use until its next update."""
    for each in parameters:
        getattr(each, "ds_active_sub_modules", set()).clear()


def _is_engines(hook: Any) -> bool:
    return home_of(hook).startswith(ENGINES)
