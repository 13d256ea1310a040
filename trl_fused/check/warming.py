"""Compiles the kernels of the check and of the first step side by side, by rehearsing passes like theirs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.batch import Layout
from trl_fused.compat.devices import autocast_dtype
from trl_fused.compat.patching import Patch, patched, replaced_forward
from trl_fused.compat.peft import adapter_layers, switch_patches
from trl_fused.compat.rehearsal import rehearsal
from trl_fused.kernels.cast.api import Caster
from trl_fused.kernels.checksum.api import Checksum
from trl_fused.kernels.head import Detail
from trl_fused.kernels.update.adamw import Rates, Slots, adamw
from trl_fused.model.anatomy import Anatomy
from trl_fused.runtime.heads.logps import LogpHead
from trl_fused.runtime.heads.tap import FusedHead
from trl_fused.runtime.packed import LayerOptions, run_packed

_COLUMNS = 768  # of the head: a first, a later and a last slab, each of which has a kernel of its own


def warm_kernels(
    model: nn.Module, head: FusedHead, layout: Layout, options: LayerOptions, trained: list[Tensor], detail: Detail
) -> None:
    """`trained` are twins of the model's weights. A kernel that this misses is compiled when it is first launched."""
    assert layout.packing is not None
    packing, targets = layout.packing, torch.zeros_like(layout.sequences.targets)
    if isinstance(head.kind, LogpHead) and head.anatomy.projections:
        head = replace(head, kind=replace(head.kind, vocab_size=min(_COLUMNS, head.kind.vocab_size)), workspace_mib=0)

    def score(detail: Detail, switches: Sequence[Patch] = ()) -> Tensor:
        adding = replace(options, adds_to_grad=torch.is_grad_enabled())
        with _one_layer_of_each_kind(head.anatomy), patched(switches):
            forward = partial(run_packed, model, head.anatomy, packing.tree, adding)
            return head.during(forward, packing.pick, targets, detail)[0].logps.sum()

    def train() -> None:
        with torch.enable_grad():
            total = score(detail)
        vectors = [each for each in trained if each.ndim == 1]
        with torch.autocast(total.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
            for adds in (False, True):  # into a gradient in the weight's dtype, or into one in float32
                for each in vectors if adds else ():
                    each.grad = torch.zeros_like(each)
                torch.autograd.grad(total, trained, retain_graph=True, allow_unused=True)

    # The slowest to compile come first.
    jobs: list[Callable[[], object]] = [train] * bool(trained) + [partial(score, Detail.LOGPS)]
    # As a reference runs. Switching off a merged adapter would unmerge it.
    if adapters := [each for each in adapter_layers(model) if not getattr(each, "merged_adapters", None)]:
        jobs.append(partial(score, Detail.LOGPS, switch_patches(adapters, [])))
    if (half := autocast_dtype(targets.device)) and any(each.dtype == torch.float32 for each in trained):
        jobs.append(partial(Caster(), [(targets.new_zeros(8).float(), targets.new_zeros(8, dtype=half))]))
    jobs += [
        partial(_update, dtype, targets.device) for dtype in {each.dtype for each in trained} if dtype.itemsize == 2
    ]
    jobs.append(partial(Checksum(targets.device), [targets.new_zeros(2)]))
    with rehearsal():
        for job in jobs:
            with suppress(Exception):  # The check meets it again, and names it.
                job()
    for each in trained:
        each.grad = None


def _update(dtype: torch.dtype, device: torch.device) -> None:
    kinds = (dtype, dtype, torch.int16, torch.bfloat16, torch.float32)
    adamw([Slots(*(torch.zeros(1, dtype=each, device=device) for each in kinds))], Rates.of(1, 0, (0, 0), 1, 0))


@contextmanager
def _one_layer_of_each_kind(anatomy: Anatomy) -> Iterator[None]:
    """The others give the latest output again. Those that run keep their `forward`, which decides on kernels."""
    outputs: list[Any] = []
    kinds, windows = set(), getattr(anatomy.config, "layer_types", None) or ()
    with ExitStack() as stack:
        for index, layer in enumerate(anatomy.layers):
            kind = (*map(type, layer.children()), *windows[index : index + 1])
            if kind in kinds:
                stack.enter_context(replaced_forward(layer, lambda *_, **__: outputs[-1]))
            else:
                stack.enter_context(layer.register_forward_hook(lambda _, inputs, output: outputs.append(output)))
            kinds.add(kind)
        yield
