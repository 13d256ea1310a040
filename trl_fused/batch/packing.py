"""Lays a padded batch out as one row without padding, in which two sequences share their common prefix.

Sequence i of the first half and sequence i of the second are a couple: a pair's answers, or a KTO row and its KL
sequence. The row holds the first whole, then what the second doesn't share with it, then the next couple.
Attention sees each as a segment whose keys are its whole sequence, gathered from the row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trl_fused.batch.sequences import Sequences

_MIN_BUCKET = 128
_MIN_LONGEST = 1024
_FILLER_SEGMENT = 896  # stays within _MIN_LONGEST when a bucket rounds up by an eighth


@dataclass(frozen=True)
class PackedRow:
    """What the decoder is given: T tokens in S segments, which have K keys."""

    input_ids: Tensor  # [1, T]
    position_ids: Tensor  # [1, T] as in the padded batch
    counts: Tensor  # [1, T] how many sequences of the first group hold each token
    key_tokens: Tensor  # [K] the token behind each key
    own_keys: Tensor  # [T] each token's key in its own segment
    shared_keys: Tensor  # [T] its key in the couple's second segment, or -1
    query_starts: Tensor  # [S + 1] int32
    key_starts: Tensor  # [S + 1] int32
    query_lengths: list[int]  # [S]
    key_lengths: list[int]  # [S]
    longest: int  # no segment has more keys


@dataclass(frozen=True)
class PackedLayout:
    row: PackedRow
    sources: list[Tensor]  # for each group, [N]: the token of the row whose hidden state predicts each scored token


def bucket_size(tokens: int) -> int:
    """Rounds up to one of eight sizes in each octave, which wastes 4% on average."""
    step = max(_MIN_BUCKET, 1 << max(0, tokens.bit_length() - 4))
    return -(-tokens // step) * step


def pack(groups: Sequence[Sequences], *, coupled: bool = True, min_bucket: int | None = None) -> PackedLayout:
    """Packs the groups' sequences, taken in order.

    Given `min_bucket`, the row is filled up to a bucket of at least that many tokens, on which alone its shapes depend.
    """
    sequences = [ids[:n] for group in groups for ids, n in zip(group.input_ids.numpy(), group.lengths, strict=True)]
    half = len(sequences) // 2
    order = [i + side for i in range(half) for side in (0, half)] if coupled else range(len(sequences))
    places: dict[int, np.ndarray] = {}  # for each sequence, where its tokens lie in the row
    ids, positions, keys, size = [], [], [], 0
    for index in order:
        tokens, shared = sequences[index], np.empty(0, np.int64)
        if coupled and index >= half:
            shared = places[index - half][: _common_prefix(sequences[index - half], tokens)]
        new = len(tokens) - len(shared)
        places[index] = np.concatenate([shared, np.arange(size, size + new)])
        ids.append(tokens[len(shared) :])
        positions.append(np.arange(len(shared), len(tokens)))
        keys.append(places[index][: None if new else 0])
        size += new
    # A batch of empty rows gets one token, since no model takes none.
    total = max(1, size) if min_bucket is None else bucket_size(max(1, size, min_bucket))
    # Filler has segments of its own, short enough to cost little attention and to leave `longest` alone.
    for filler in np.array_split(np.arange(size, total), 1 + (min_bucket or 0) // _FILLER_SEGMENT):
        ids.append(np.full(len(filler), groups[0].input_ids[0, 0].item()))
        positions.append(np.zeros_like(filler))
        keys.append(filler)

    held = np.concatenate([places[index] for index in range(len(groups[0].lengths))])
    row = _index_row(ids, positions, keys, np.bincount(held, minlength=total), min_bucket is not None)
    sources, first = [], 0
    for group in groups:
        masks = enumerate(group.loss_mask.numpy(), first)
        sources.append(torch.from_numpy(np.concatenate([places[i][mask.nonzero()[0] - 1] for i, mask in masks])))
        first += len(group.lengths)
    return PackedLayout(row, sources)


def _common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def _index_row(
    ids: list[np.ndarray], positions: list[np.ndarray], keys: list[np.ndarray], counts: np.ndarray, bucketed: bool
) -> PackedRow:
    query_lengths, key_lengths, size = list(map(len, ids)), list(map(len, keys)), len(counts)
    query_starts, key_starts = np.cumsum([0, *query_lengths]), np.cumsum([0, *key_lengths])
    key_tokens = np.concatenate(keys)
    is_own = key_tokens >= np.repeat(query_starts[:-1], key_lengths)
    shared_keys = np.full(size, -1)
    shared_keys[key_tokens[~is_own]] = (~is_own).nonzero()[0]
    if bucketed:
        key_tokens = np.pad(key_tokens, (0, 2 * size - len(key_tokens)))
    return PackedRow(
        input_ids=torch.from_numpy(np.concatenate(ids))[None],
        position_ids=torch.from_numpy(np.concatenate(positions))[None],
        counts=torch.from_numpy(counts)[None],
        key_tokens=torch.from_numpy(key_tokens),
        own_keys=torch.from_numpy(is_own.nonzero()[0]),
        shared_keys=torch.from_numpy(shared_keys),
        query_starts=torch.from_numpy(query_starts).int(),
        key_starts=torch.from_numpy(key_starts).int(),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        longest=max(_MIN_LONGEST, 1 << (max(key_lengths) - 1).bit_length()),
    )
