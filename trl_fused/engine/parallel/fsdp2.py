"""PyTorch's fully sharded data parallelism, which gathers and reduces from hooks of its own."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from trl_fused.compat.modules import Place, is_shard, places_of
from trl_fused.compat.sharding import fsdp_state, gathered_dtypes, gradient_itemsize
from trl_fused.engine.parallel.handing import empty_pass
from trl_fused.engine.parallel.sharded import Sharded, Unit
from trl_fused.engine.parallel.single import Pending
from trl_fused.model.anatomy import Anatomy


class FSDP2(Sharded):
    """Each backward pass adds its reduced gradients to the shards, unless the caller has switched that off."""

    def before_pass(self, model: Any, last: bool, accumulates: bool) -> None:
        """Holds whole gradients until the last pass wherever the Trainer would until the last batch."""
        if self._holds_gradients(accumulates) and fsdp_state(model):
            model.set_requires_gradient_sync(last)

    def prepare(self, anatomy: Anatomy) -> None:
        """The backward pass would end by gathering frozen embeddings, which it never reads."""
        embeddings = anatomy.model.get_input_embeddings()
        state = fsdp_state(embeddings)
        is_alone = state and [fsdp_state(each) for each in anatomy.model.modules()].count(state) == 1
        if is_alone and type(embeddings).forward is nn.Embedding.forward and not embeddings.weight.requires_grad:
            embeddings.set_unshard_in_backward(False)

    def pending_bytes(self, model: nn.Module, pending: Pending) -> Counter[torch.device]:
        sizes = super().pending_bytes(model, pending)
        if self._holds_gradients(pending.accumulates) and fsdp_state(model):
            trained = [each for each in model.parameters() if each.requires_grad]
            size = sum(each.numel() * (gradient_itemsize(model) or each.itemsize) for each in trained)
            sizes[self.accelerator.device] += size
        return sizes

    def obstacle(self, model: nn.Module, device: torch.device) -> str | None:
        if not fsdp_state(model):
            return "FSDP2 wasn't applied to the whole model"
        if len(gathered_dtypes(model)) > 1:
            return "their units differ in precision"
        return super().obstacle(model, device)

    def whole_itemsize(self, model: nn.Module) -> int | None:
        dtype = next(iter(gathered_dtypes(model)))
        return None if dtype is None else dtype.itemsize

    def units(self, model: nn.Module, trains: bool) -> list[Unit]:
        found: dict[Any, Unit] = {}

        def visit(module: nn.Module, places: list[Place]) -> None:
            if state := fsdp_state(module):
                places = found.setdefault(state, Unit([], partial(_unsharded, module))).places
            places += [(table, name) for table, name in places_of([module]) if is_shard(table[name])]
            for child in module.children():
                visit(child, places)

        self.release(model)
        visit(model, [])
        return list(found.values())

    def release(self, model: Any) -> None:
        for module in filter(fsdp_state, model.modules()):
            module.reshard()

    def reduce(self, model: nn.Module, twins: dict[Tensor, Tensor]) -> None:
        """At the end of the root's backward pass, FSDP2 reduces what any unit holds."""
        for whole, twin in twins.items():
            whole.grad = twin.grad if whole.grad is None else whole.grad.add_(cast(Tensor, twin.grad))
        empty_pass(model, model, {}).backward()
        for whole, twin in twins.items():
            if whole.grad is not None and whole.grad is twin.grad:  # The caller has put the reduction off.
                whole.grad = whole.grad.clone()

    def _holds_gradients(self, accumulates: bool) -> bool:
        settings = None if self.accelerator is None else self.accelerator.gradient_state.plugin_kwargs
        return accumulates and settings is not None and not settings.get("sync_each_batch", False)


@contextmanager
def _unsharded(module: Any) -> Iterator[None]:
    module.unshard()
    try:
        yield
    finally:
        module.reshard()
