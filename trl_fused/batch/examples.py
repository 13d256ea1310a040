"""Examples that can be taken out of their batches and put together again."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from trl_fused.batch.sequences import Sequences, gather_sequences

Pick = tuple[int, int]  # a batch of the step, and an example of that batch


@dataclass(frozen=True)
class Examples:
    """B examples on the CPU: pairs, with all chosen sequences before all rejected ones, or single sequences."""

    sequences: Sequences  # sides * B
    sides: int = 2
    columns: dict[str, Tensor] = field(default_factory=dict)  # [B] each: labels, precomputed reference log-probs
    kl: Sequences | None = None  # KTO's B mismatched sequences
    repeats: int = 0  # the last so many only fill the batch up, and count for nothing
    picks: Sequence[Pick] = ()  # where each came from, if they were gathered

    def __len__(self) -> int:
        return len(self.sequences.lengths) // self.sides

    @property
    def real(self) -> int:
        return len(self) - self.repeats

    @property
    def chosen_tokens(self) -> int:
        return sum(self.sequences.scored_lengths[: self.real])

    @property
    def tokens(self) -> int:
        return sum(self.sequences.lengths[row] for index in range(self.real) for row in self.rows(index))

    def rows(self, index: int) -> range:
        """An example's rows of `sequences`."""
        return range(index, len(self.sequences.lengths), len(self))

    def batches(self) -> list[slice]:
        """The real examples, in runs that came from one batch."""
        sizes = [len(list(run)) for _, run in groupby(batch for batch, _ in self.picks[: self.real])] or [self.real]
        return [slice(int(stop) - size, int(stop)) for size, stop in zip(sizes, np.cumsum(sizes), strict=True)]

    def mismatched(self) -> "Examples":
        """The KL sequences as examples of their own."""
        if self.kl is None:
            raise ValueError("loss_type='kto' needs KL sequences, but the batch has no KL_input_ids.")
        return Examples(self.kl, 1, repeats=self.repeats)

    def digest(self, index: int) -> bytes:
        """Covers an example's tokens and images, and which tokens are scored."""
        digest, sequences = hashlib.blake2b(digest_size=16), self.sequences
        for row in self.rows(index):
            digest.update(sequences.lengths[row].to_bytes(8))
            for tensor in (sequences.input_ids, sequences.loss_mask):
                digest.update(tensor.numpy()[row, : sequences.lengths[row]].tobytes())
            for image in sequences.images.rows[row] if sequences.images else ():
                digest.update(image.digest)
        return digest.digest()

    @staticmethod
    def gather(batches: Sequence["Examples"], picks: Sequence[Pick], multiple: int = 1) -> "Examples":
        """Without KL sequences. With no picks, one repeat stands in, as no model takes an empty batch."""
        if not picks:
            return replace(Examples.gather(batches, [(0, 0)], multiple), repeats=1)
        first = batches[0]
        rows = [
            (batches[batch].sequences, batches[batch].rows(index)[side])
            for side in range(first.sides)
            for batch, index in picks
        ]
        columns = {
            name: torch.stack([batches[batch].columns[name][index] for batch, index in picks]) for name in first.columns
        }
        return Examples(gather_sequences(rows, multiple), first.sides, columns, picks=picks)
