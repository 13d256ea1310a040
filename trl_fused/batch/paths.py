"""A tree's sequences as padded batches again, for operations that can't follow a tree."""

import numpy as np
import torch
from torch import Tensor

from trl_fused.batch.transfer import to_device
from trl_fused.batch.tree import TokenTree

# Sequences of similar length make a group, with at most this share of padding, and a few tokens more.
_PADDING, _PADDING_OF_LEAVES, _SLACK = 0.25, 0.4, 256
_GRANULE = 16

Path = tuple[np.ndarray, int]  # a sequence's places in the row, and for how many of the last ones its output counts


def whole_sequences(tree: TokenTree, in_groups: bool = True) -> tuple[Tensor, ...]:
    """Each token's place in the groups' flattened outputs [T], and then each group's tokens [S, width].

    Every segment ends a sequence, so its tokens are computed with no others after them.
    """
    paths = _paths(tree)
    return _tables(tree, _by_length(paths, _PADDING, np.inf) if in_groups else [paths])


def leaf_sequences(tree: TokenTree, most_tokens: int) -> tuple[Tensor, ...]:
    """The same in fewer groups, without the sequences that others go on from."""
    paths, is_inner = _paths(tree), np.zeros(len(tree), bool)
    for path, own in paths:
        is_inner[path[:-own]] = True
    leaves = [(path, len(path)) for path, _ in paths if not is_inner[path[-1]]]
    return _tables(tree, _by_length(leaves, _PADDING_OF_LEAVES, most_tokens))


def _paths(tree: TokenTree) -> list[Path]:
    return [
        (np.concatenate([np.arange(*each) for each in (*ancestors, (start, stop))]), stop - start)
        for start, stop, ancestors in tree.segments
    ] or [(np.arange(len(tree)), len(tree))]


def _tables(tree: TokenTree, grouped: list[list[Path]]) -> tuple[Tensor, ...]:
    places, groups, offset = np.zeros(len(tree), np.int64), [], 0
    for members in grouped:
        width = -(-max(len(path) for path, _ in members) // _GRANULE) * _GRANULE
        groups.append(np.stack([np.pad(path, (0, width - len(path)), "edge") for path, _ in members]))
        for path, own in members:
            places[path[-own:]] = offset + np.arange(len(path) - own, len(path))
            offset += width
    return to_device(tuple(map(torch.from_numpy, (places, *groups))), tree.ends.device)


def _by_length(paths: list[Path], padding: float, most_tokens: float) -> list[list[Path]]:
    groups: list[list[Path]] = []
    width = real = 0
    for member in sorted(paths, key=lambda each: -len(each[0])):
        real += len(member[0])
        padded = width * (len(groups[-1]) + 1) if groups else np.inf
        if (1 - padding) * padded > real + _SLACK or padded > most_tokens:
            groups.append([])
            width = real = len(member[0])
        groups[-1].append(member)
    return groups
