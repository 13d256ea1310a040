"""What FSDP2 and ZeRO share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trl_fused.compat.devices import FLOATS
from trl_fused.compat.modules import Place, is_shard, local_part
from trl_fused.engine.parallel.group import Group
from trl_fused.model.anatomy import Anatomy


class Unit(NamedTuple):
    """Parameters that are gathered together. Within `gathered`, their places hold whole ones."""

    places: list[Place]
    gathered: Callable[[], AbstractContextManager[object]]


class Sharded(Group):
    """A pass gathers weights from all processes, or sends its gradients to them.

    Where there is room, `Gathered` takes the steps in its place, and asks it the questions from `obstacle` on.
    """

    weights_stay, in_lockstep = False, True

    def keep_pace(self, number: int) -> int:
        return max(self.gather(number))

    def usable_bytes(self, free: float) -> float:
        """The rest is for gathered weights too. All processes take as many passes, so they plan for the same."""
        return 0.6 * min(self.gather(free))

    def prepare(self, anatomy: Anatomy) -> None:
        """Sets the engine's switches for the policy, once it is wrapped."""

    def obstacle(self, model: nn.Module, device: torch.device) -> str | None:
        """Why passes can't go round the sharding engine, whatever the memory."""
        parts = [local_part(each) for each in model.parameters() if is_shard(each)]
        if any(each.device.type != device.type for each in parts):
            return "they are offloaded"
        plain = all(type(each) in (Tensor, nn.Parameter) and each.dtype in FLOATS for each in parts)
        if parts and (not plain or any(hasattr(each, "quant_state") for each in model.modules())):
            return "they are quantized"
        return None

    def whole_itemsize(self, model: nn.Module) -> int | None:
        """That of gathered weights, if it isn't their shards'."""
        return None

    def units(self, model: nn.Module, trains: bool) -> list[Unit]:
        """All parameters that the engine gathers or has hooks on."""
        raise NotImplementedError

    def release(self, model: nn.Module) -> None:
        """Lets go of what a pass without gradients has left gathered."""

    def backward_round(self, loss: Tensor) -> None:
        """Of a pass that went round the engine."""
        self.backward(loss, last=False)

    def reduce(self, model: nn.Module, twins: dict[Tensor, Tensor]) -> None:
        """Takes the twins' gradients as those of the parameters that a unit's places held while it was gathered."""
        raise NotImplementedError
