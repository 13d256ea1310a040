"""Reads the images of a trainer's batches, and chooses the rows on which they are checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trl_fused.batch import Examples, Sequences
from trl_fused.batch.examples import Pick
from trl_fused.batch.images import find_images
from trl_fused.trainers.batches import Reader


@dataclass(frozen=True)
class _ImageReader:
    """Data loader workers get a copy of it."""

    read: Reader
    placeholder: int
    patches_per_token: int

    def __call__(self, batch: Mapping[str, Any]) -> Examples:
        examples = self.read(batch)
        kl = None if examples.kl is None else self._with_images(examples.kl)
        return replace(examples, sequences=self._with_images(examples.sequences), kl=kl)

    def _with_images(self, sequences: Sequences) -> Sequences:
        images = find_images(sequences.tokens(), sequences.extras, self.placeholder, self.patches_per_token)
        return replace(sequences, images=images)


def with_images(read: Reader, config: Any) -> Reader:
    """`read` itself, if the model's config names no image token."""
    placeholder = getattr(config, "image_token_id", None)
    merged = getattr(getattr(config, "vision_config", None), "spatial_merge_size", 1)
    return read if placeholder is None else _ImageReader(read, placeholder, merged**2)


def rows_to_check(sample: Sequence[Examples]) -> Examples | None:
    """Of the examples with an image and a scored token: one of median length, and one with other images."""
    found: dict[Pick, tuple[int, list[bytes]]] = {}
    for number, batch in enumerate(sample):
        images = batch.sequences.images
        for index in range(len(batch)):
            if images is not None and images.rows[index] and batch.sequences.scored_lengths[index]:
                found[number, index] = batch.sequences.lengths[index], [each.digest for each in images.rows[index]]
    if not found:
        return None
    first = sorted(found, key=found.__getitem__)[len(found) // 2]
    others = [pick for pick in found if found[pick][1] != found[first][1]]
    # Several images show more than one does, and a short row is cheap.
    others.sort(key=lambda pick: (-len(found[pick][1]), found[pick][0]))
    return Examples.gather(sample, [first, *others[:1]])
