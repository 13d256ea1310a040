"""Gathers some of FSDP2's shards by themselves. Its own unit would bring a layer's frozen weights with an adapter's."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from trl_fused.compat.modules import local_part
from trl_fused.compat.sharding import all_gather
from trl_fused.kernels.parts import up_to

_TOGETHER = 2**27  # elements


def can_gather_apart(shard: Any) -> bool:
    """Whether its rows are divided over the last dimension of its mesh, and over no other."""
    if not hasattr(shard, "placements"):
        return False
    *others, last = shard.placements
    return last.is_shard(0) and all(each.is_replicate() for each in others)


def gather_apart(wholes: Mapping[Any, Tensor]) -> None:
    """Fills each shard's whole tensor, which may have another dtype. Every process must call this."""
    for (mesh, _), alike in groupby(wholes.items(), lambda each: (each[0].device_mesh, each[1].dtype)):
        for part in up_to(_TOGETHER, alike, lambda each: each[1].numel()):
            _gather(dict(part), mesh.get_group(mesh.ndim - 1))


def _gather(wholes: dict[Tensor, Tensor], group: Any) -> None:
    # Rows that don't divide evenly leave the last processes with fewer, or none.
    sizes = [math.ceil(len(each) / group.size()) * math.prod(each.shape[1:]) for each in wholes.values()]
    own, held = next(iter(wholes.values())).new_zeros(sum(sizes)), [local_part(each).flatten() for each in wholes]
    torch._foreach_copy_([slot[: len(each)] for slot, each in zip(own.split(sizes), held, strict=True)], held)
    everyones = own.new_empty(group.size(), len(own))
    all_gather(everyones.view(-1), own, group)
    parts = zip(wholes.values(), everyones.split(sizes, 1), strict=True)
    torch._foreach_copy_(list(wholes.values()), [part.flatten()[: each.numel()].view_as(each) for each, part in parts])
