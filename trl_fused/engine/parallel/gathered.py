"""A sharded run's steps, where whole weights and gradients fit: they are gathered once, and reduced once.

Passes between the two go round the sharding engine, as they go round DDP. So graphs work, processes may differ in
their passes, and one that runs out of memory can do its passes again.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trl_fused.compat.modules import is_shard, plain_parts, whole_shape
from trl_fused.compat.sharding import engine_hook_tables, without_engine_hooks
from trl_fused.engine.parallel.apart import can_gather_apart, gather_apart
from trl_fused.engine.parallel.group import Group
from trl_fused.engine.parallel.sharded import Sharded
from trl_fused.engine.parallel.single import Pending
from trl_fused.kernels.checksum.api import Checksum


class WholeWeights:
    """Plain twins of a model's sharded parameters, which keep their addresses from step to step."""

    def __init__(self, model: nn.Module, sharded: Sharded, device: torch.device, trains: bool) -> None:
        self._model, self._sharded, self._trains = model, sharded, trains
        self._units, self._hooks = sharded.units(model, trains), engine_hook_tables(model)
        self._sum = Checksum(device)
        self.forget()

    def forget(self) -> None:
        self._twins: dict[Tensor, Tensor] = {}  # by the model's own parameter
        self._gathered: dict[Tensor, Tensor] = {}  # likewise, what stands in its place while it is gathered
        self.owners: dict[Tensor, Tensor] = {}  # by the twin
        self._checksum: Tensor | None = None

    def sizes(self) -> tuple[int, int]:
        """The bytes of the twins that are yet to be made, and of the gradients of all."""
        itemsize, weights, gradients = self._sharded.whole_itemsize(self._model), 0, 0
        for each in self._own():
            size = math.prod(whole_shape(each)) * (itemsize or each.itemsize)
            weights += size * (is_shard(each) and each not in self._twins)
            gradients += size * self._is_trained(each)
        return weights, gradients

    def frozen_ones_changed(self) -> bool:
        """This process's shards, since the last call. Waits for the device."""
        frozen = (each for each in self._own() if is_shard(each) and not self._is_trained(each))
        before, self._checksum = self._checksum, self._sum([part for each in frozen for part in plain_parts(each)])
        return before is not None and not torch.equal(before, self._checksum)

    @torch.no_grad()
    def gather(self, frozen_too: bool) -> None:
        """Every process must call this."""
        twins: dict[Tensor, Tensor] = {}
        apart: list[Tensor] = []
        for unit in self._units:
            own = [table[name] for table, name in unit.places]
            stale = [each for each in own if frozen_too or self._is_trained(each) or each not in self._twins]
            if len(stale) < len(own) and all(each in self._twins and can_gather_apart(each) for each in stale):
                apart += stale
            elif stale:
                with unit.gathered():
                    self._copy({each: table[name] for each, (table, name) in zip(own, unit.places, strict=True)})
            twins |= {each: self._twins[each].requires_grad_(self._is_trained(each)) for each in own}
        gather_apart({each: twins[each] for each in apart})
        self._twins, self.owners = twins, {twin: each for each, twin in twins.items()}

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        slots = [(table, name, table[name]) for unit in self._units for table, name in unit.places]
        try:
            for table, name, own in slots:
                table[name] = self._twins[own]
            with without_engine_hooks(self._hooks):
                yield
        finally:
            for table, name, own in slots:
                table[name] = own

    @contextmanager
    def gradients(self) -> Iterator[Callable[[], dict[Tensor, Tensor]]]:
        """Gives the twins that have one, as `Sharded.reduce` takes them. Afterwards none has."""
        try:
            yield lambda: {self._gathered[each]: twin for each, twin in self._twins.items() if twin.grad is not None}
        finally:
            for twin in self._twins.values():
                twin.grad = None

    def agree_on_gradients(self, gather: Callable[[set[int]], list[set[int]]]) -> None:
        """A weight that only another process's rows have reached gets zeros, as all must reduce the same ones."""
        twins = list(self._twins.values())
        lacking = {index for index, twin in enumerate(twins) if twin.requires_grad and twin.grad is None}
        for index in lacking - set.intersection(*gather(lacking)):
            twins[index].grad = torch.zeros_like(twins[index])

    def _copy(self, wholes: dict[Tensor, Tensor]) -> None:
        self._gathered |= wholes
        for own, whole in wholes.items():
            if not is_shard(own):
                self._twins[own] = nn.Parameter(whole.detach()) if own not in self._twins else self._twins[own]
                self._twins[own].data = whole.detach()
            elif own not in self._twins:
                self._twins[own] = nn.Parameter(whole.detach().clone())
            else:
                self._twins[own].copy_(whole)

    def _own(self) -> list[Tensor]:
        self._sharded.release(self._model)
        return list(dict.fromkeys(table[name] for unit in self._units for table, name in unit.places))

    def _is_trained(self, parameter: Tensor) -> bool:
        return self._trains and parameter.requires_grad


@dataclass(frozen=True, kw_only=True)
class Gathered(Group):
    sharded: Sharded
    weights: Sequence[WholeWeights] = field(compare=False)  # the policy's, and any separate reference's
    on_frozen_change: Callable[[], None] = field(compare=False)

    def whole_bytes(self) -> int:
        return sum(sum(each.sizes()) for each in self.weights)

    def pending_bytes(self, model: nn.Module, pending: Pending) -> Counter[torch.device]:
        sizes = self.sharded.pending_bytes(model, pending._replace(gradients=True, accumulates=False))
        for weights, gradients in (each.sizes() for each in self.weights):
            sizes[next(iter(sizes))] += weights + pending.gradients * gradients
        return sizes

    def own_weight(self, tensor: Tensor) -> Tensor:
        return next((each.owners[tensor] for each in self.weights if tensor in each.owners), tensor)

    def called(self, model: nn.Module) -> nn.Module:
        return model.get_submodule("module") if type(model).__name__ == "DeepSpeedEngine" else model

    @contextmanager
    def reducing_once(self, model: nn.Module) -> Iterator[None]:
        changes = self.gather([each.frozen_ones_changed() for each in self.weights])
        for weights, changed in zip(self.weights, map(any, zip(*changes, strict=True)), strict=True):
            weights.gather(changed)
            if changed:
                self.on_frozen_change()
        with self.weights[0].gradients() as gradients:
            with ExitStack() as stack:
                for weights in self.weights:
                    stack.enter_context(weights.standing_in())
                yield
            self.weights[0].agree_on_gradients(self.gather)
            self.sharded.reduce(model, gradients())

    def backward(self, loss: Tensor, last: bool) -> None:
        with torch.autocast(loss.device.type, enabled=False):
            self.sharded.backward_round(loss)

    def end_run(self) -> None:
        for weights in self.weights:
            weights.forget()
