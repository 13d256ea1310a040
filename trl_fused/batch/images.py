"""Tells which of a batch's images belong to which sequence, so that they can go wherever it goes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

PIXELS, GRID = "pixel_values", "image_grid_thw"
# Inputs that are 1 at an image's tokens, and 0 at all others.
BLOCK_MARKS, POSITION_MARKS = "token_type_ids", "mm_token_type_ids"


class Image(NamedTuple):
    inputs: dict[str, Tensor]  # its rows of the pixels and of the grid
    digest: bytes  # of those
    start: int  # of its placeholders in their sequence
    tokens: int

    @property
    def stop(self) -> int:
        return self.start + self.tokens


class Images(NamedTuple):
    """Those of B sequences. They stay on the host, as `to_device` doesn't look into a named tuple."""

    rows: list[list[Image]]  # [B]
    placeholder: int  # the token id
    marks: frozenset[str] = frozenset()  # those that the processor gives

    @property
    def tokens(self) -> int:
        """Of the distinct images."""
        return sum({image.digest: image.tokens for row in self.rows for image in row}.values())

    def keys(self, row: int, ids: np.ndarray, weight: float) -> np.ndarray:
        """`ids`, with a negative number that stands for the image in place of its placeholders."""
        parts, done = [], 0
        for image in self.rows[row]:
            key = ~(int.from_bytes(image.digest[:8]) >> 1)
            parts += [ids[done : image.start], np.full(round(image.tokens * weight), key, np.int64)]
            done = image.stop
        return np.concatenate([*parts, ids[done:]])

    def model_inputs(self, images: Sequence[Image], input_ids: Tensor) -> dict[str, Tensor]:
        """What the processor would give for `input_ids`, whose placeholders are those of `images`."""
        names = images[0].inputs if images else ()
        inputs = {name: torch.cat([image.inputs[name] for image in images]) for name in names}
        return inputs | self.marks_for(input_ids)

    def marks_for(self, input_ids: Tensor) -> dict[str, Tensor]:
        return {name: (input_ids == self.placeholder).long() for name in self.marks}


def gather_images(picks: Iterable[tuple[Images | None, int]]) -> Images | None:
    rows, found = [], None
    for images, row in picks:
        rows.append([] if images is None else images.rows[row])
        if images is not None:
            found = images._replace(marks=images.marks | (found or images).marks)
    return found and found._replace(rows=rows)


def find_images(
    tokens: Sequence[np.ndarray], extras: Mapping[str, Tensor], placeholder: int, patches_per_token: int
) -> Images | None:
    """None unless `extras` are all understood, and each image fills one run of placeholders, in the batch's order."""
    marks = frozenset(extras.keys() & {BLOCK_MARKS, POSITION_MARKS})
    if extras.keys() - marks not in (set(), {PIXELS}, {PIXELS, GRID}):
        return None
    if not all(torch.is_tensor(item) and not item.requires_grad for item in extras.values()):
        return None
    held = [ids == placeholder for ids in tokens]
    for name in marks:
        if not all(np.array_equal(row[: len(own)], own) for row, own in zip(extras[name].cpu(), held, strict=True)):
            return None
    waiting = _cut(extras, sum(int(row.sum()) for row in held), patches_per_token)
    if waiting is None:
        return None
    rows: list[list[Image]] = []
    for row in held:
        rows.append([])
        for start, stop in np.flatnonzero(np.diff(row, prepend=False, append=False)).reshape(-1, 2).tolist():
            # A model that reads marks takes a run of them for one image.
            while start < stop:
                image = waiting.pop(0)._replace(start=start)
                if image.stop > stop or marks and image.stop < stop:
                    return None
                rows[-1].append(image)
                start = image.stop
    return Images(rows, placeholder, marks)


def _cut(extras: Mapping[str, Tensor], placeholders: int, patches_per_token: int) -> list[Image] | None:
    """With a grid, each row of the pixels is a patch. Without, it is an image, and all take equally many tokens."""
    if PIXELS not in extras:
        return None if placeholders else []
    pixels = extras[PIXELS].cpu()
    sizes = extras[GRID].prod(-1).tolist() if GRID in extras else [1] * len(pixels)
    tokens = [size // patches_per_token if GRID in extras else placeholders // len(pixels) for size in sizes]
    if pixels.ndim != (2 if GRID in extras else 4) or (sum(sizes), sum(tokens)) != (len(pixels), placeholders):
        return None
    if not min(tokens, default=0):
        return None
    images = []
    for index, part in enumerate(pixels.split(sizes)):
        inputs = {PIXELS: part} | ({GRID: extras[GRID][index : index + 1].cpu()} if GRID in extras else {})
        images.append(Image(inputs, _digest(inputs), 0, tokens[index]))
    return images


def _digest(inputs: Mapping[str, Tensor]) -> bytes:
    # A batch has hundreds of megabytes of pixels, over which a cryptographic hash would take as long as a pass.
    digest = xxhash.xxh3_128()
    for tensor in inputs.values():
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
