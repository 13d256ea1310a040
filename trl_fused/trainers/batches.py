"""Batches that carry their scoring inputs from the collator, on the CPU, to the step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_fused.batch import ScoringInputs, to_device

Reader = Callable[[Mapping[str, Any]], ScoringInputs]


class Batch(dict[str, Any]):
    """What TRL's collator returned, with the scoring inputs derived from it."""

    inputs: ScoringInputs | None = None
    real_examples: int | None = None  # accelerate fills the last batches of several processes with repeated rows
    _stamp: list[tuple[Tensor, int]] | None = None

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "Batch":
        """Called by accelerate's data loader."""
        moved = Batch(to_device(dict(self), device))
        moved.inputs, moved.real_examples = to_device(self.inputs, device), self.real_examples
        moved._stamp = moved._tensors()
        return moved

    def current_inputs(self) -> ScoringInputs | None:
        """None if the batch was edited after they were derived."""
        then, now = (
            [(id(tensor), version) for tensor, version in each or ()] for each in (self._stamp, self._tensors())
        )
        return self.inputs if self._stamp is None or then == now else None

    def _tensors(self) -> list[tuple[Tensor, int]]:
        return [(item, 0 if item.is_inference() else item._version) for item in self.values() if torch.is_tensor(item)]


@dataclass(frozen=True)
class InputBuilder:
    """Derives scoring inputs from a collated batch. Data loader workers get a copy of it."""

    read: Reader
    input_size: int | None
    output_size: int | None
    packed: bool
    min_bucket: int | None  # None leaves token counts as they are

    def __call__(self, batch: Mapping[str, Any]) -> ScoringInputs:
        inputs = self.read(batch)
        inputs.check_ids(self.input_size, self.output_size)
        return inputs.packed(self.min_bucket) if self.packed else inputs


@dataclass(frozen=True)
class BatchCollator:
    collate: Callable[[list[Any]], Mapping[str, Any]]
    build: InputBuilder

    def __call__(self, rows: list[Any]) -> Batch:
        batch = Batch(self.collate(rows))
        batch.inputs = self.build(batch)
        return batch
