"""Lays sequences out as one row without padding, in which every prefix that they have in common stands once.

The row is their trie in depth-first order. A token's descendants then follow it without a gap, so one number for each
token says who attends to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Segment(NamedTuple):
    """The tokens that one sequence adds to the row. They attend to each other causally, and to all their ancestors."""

    start: int
    stop: int
    ancestors: tuple[tuple[int, int], ...]  # ranges of the row, in the sequence's order


@dataclass(frozen=True)
class TokenTree:
    """What the decoder is given: T tokens, filler included. Token q sees token k if k <= q < ends[k]."""

    input_ids: Tensor  # [1, T]
    position_ids: Tensor  # [1, T] as in the padded batch
    ends: Tensor  # [T] int32: one past each token's last descendant
    counts: Tensor  # [1, T] how many sequences hold each token; 0 for filler
    segments: tuple[Segment, ...] = ()  # on the host; filler is in none
    tables: tuple[Tensor, ...] = ()  # what a recurrent mixer needs to know of the segments, on the device
    both_ways: tuple[Segment, ...] = ()  # on the host: runs whose tokens see the run's later ones too

    def __len__(self) -> int:
        return len(self.ends)


def build_tree(sequences: Sequence[np.ndarray], sizes: Sequence[int] = ()) -> tuple[TokenTree, list[np.ndarray]]:
    """Returns the tree, filled up to the smallest of `sizes` that holds it, and each sequence's places in its row."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    paths = [np.empty(0, np.int64)] * len(sequences)
    segments, size, previous = [], 0, None
    for index in order:
        shared = paths[index] if previous is None else paths[previous]
        shared = shared[: 0 if previous is None else common_prefix(sequences[previous], sequences[index])]
        stop = size + len(sequences[index]) - len(shared)
        paths[index] = np.concatenate([shared, np.arange(size, stop)])
        if stop > size:
            segments.append(Segment(size, stop, ranges(shared)))
        size, previous = stop, index

    # No model takes a row without a token.
    total = min((each for each in sizes if each >= size), default=max(1, size))
    # Filler is a token of the batch, since the padding id may have no embedding.
    ids = np.full(total, next((tokens[0] for tokens in sequences if len(tokens)), 0), np.int64)
    positions, counts = np.zeros((2, total), np.int64)
    ends = np.arange(1, total + 1, dtype=np.int32)
    for index in order:
        path = paths[index]
        ids[path], positions[path], ends[path] = sequences[index], np.arange(len(path)), path[-1:] + 1
        counts[path] += 1
    ids_row, positions_row, counts_row = (torch.from_numpy(each)[None] for each in (ids, positions, counts))
    return TokenTree(ids_row, positions_row, torch.from_numpy(ends), counts_row, tuple(segments)), paths


def tree_size(sequences: Sequence[np.ndarray]) -> int:
    """The tokens of their tree, without building it."""
    ordered = sorted(sequences, key=np.ndarray.tobytes)
    return sum(map(len, ordered)) - sum(map(common_prefix, ordered, ordered[1:]))


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def ranges(path: np.ndarray) -> tuple[tuple[int, int], ...]:
    if not len(path):
        return ()
    lasts = (path[1:] != path[:-1] + 1).nonzero()[0]
    starts, stops = [int(path[0]), *path[lasts + 1].tolist()], [*(path[lasts] + 1).tolist(), int(path[-1]) + 1]
    return tuple(zip(starts, stops, strict=True))
