"""Cuts the examples of an optimizer step into passes, whatever batches they came in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trl_fused.batch.examples import Examples, Pick
from trl_fused.batch.tree import common_prefix, tree_size

# A pass costs as much as this share of a full one before its first token.
_OVERHEAD = 1 / 8
# Filling a pass looks at no more groups than this, which keeps scheduling linear in the size of the step.
_CANDIDATES = 24


@dataclass(frozen=True)
class PassSizes:
    """In tokens: those of the tree if `packed`, and otherwise rows times width."""

    capacity: int  # only what can't be split gets a larger pass
    packed: bool = True
    fixed: tuple[int, ...] = ()  # a packed pass is filled up to one of these, if any holds it
    multiple: int = 1  # of a padded pass's width
    image_weight: float = 1  # an image token counts as so many, for what the vision tower keeps


class _Unit(NamedTuple):
    """What must stay in one pass."""

    picks: list[Pick]
    sequences: list[np.ndarray]


def schedule(batches: Sequence[Examples], sizes: PassSizes, whole_batches: bool = False) -> list[list[Pick]]:
    """Each real example is in exactly one pass. Within a pass, examples keep the order of their batches."""
    units = _units(batches, sizes, whole_batches)
    arrange = _merge_in_order if whole_batches else _pack_trees if sizes.packed else _group_by_length
    passes = arrange(units, sizes) if units else []
    return [sorted(pick for unit in members for pick in unit.picks) for members in passes]


def related(batches: Sequence[Examples], sizes: PassSizes) -> list[tuple[list[Pick], int]]:
    """The real examples in groups that share a prefix, each with the tokens that it adds to a pass."""
    units = _units(batches, sizes, whole_batches=False)
    if not sizes.packed:
        return [(unit.picks, len(unit.sequences) * _width(unit.sequences, sizes)) for unit in units]
    groups, weights, _ = _grouped(units, sizes) if units else ([], [], 0)
    return [
        ([pick for unit in group for pick in unit.picks], each) for group, each in zip(groups, weights, strict=True)
    ]


def _units(batches: Sequence[Examples], sizes: PassSizes, whole_batches: bool) -> list[_Unit]:
    units = []
    for number, batch in enumerate(batches):
        tokens, real = batch.keys(sizes.image_weight), range(batch.real)
        for part in [real] if whole_batches and real else ([index] for index in real):
            sequences = [each for index in part for each in tokens[index]]
            units.append(_Unit([(number, index) for index in part], sequences))
    return units


def _merge_in_order(units: list[_Unit], sizes: PassSizes) -> list[list[_Unit]]:
    """An objective on a batch may keep state or draw random numbers, so it gets the batches in their order."""
    passes = [units[:1]]
    for unit in units[1:]:
        sequences = [sequence for each in (*passes[-1], unit) for sequence in each.sequences]
        tokens = tree_size(sequences) if sizes.packed else len(sequences) * _width(sequences, sizes)
        if tokens > sizes.capacity:
            passes.append([])
        passes[-1].append(unit)
    return passes


def _width(sequences: list[np.ndarray], sizes: PassSizes) -> int:
    return -(-max(1, *map(len, sequences)) // sizes.multiple) * sizes.multiple


def _grouped(units: list[_Unit], sizes: PassSizes) -> tuple[list[list[_Unit]], list[int], int]:
    """The groups, their weights, and the tokens that all of them share."""
    units = sorted(units, key=lambda unit: unit.sequences[0].tobytes())
    firsts = [unit.sequences[0] for unit in units]
    shared = [0, *map(common_prefix, firsts, firsts[1:])]  # with the unit before
    everywhere = min(shared[1:], default=0)  # such as a system prompt; every pass holds it once

    # Neighbours that share much more, such as the pairs of one prompt, stay together.
    groups: list[list[_Unit]] = []
    weights: list[int] = []  # at least what each group adds to a pass
    for unit, prefix in zip(units, shared, strict=True):
        size = tree_size(unit.sequences)
        is_related = groups and prefix - everywhere > (size - everywhere) / 8
        if is_related and everywhere + weights[-1] + size - prefix <= sizes.capacity:
            groups[-1].append(unit)
            weights[-1] += size - prefix
            continue
        groups.append([unit])
        weights.append(size - everywhere)
    return groups, weights, everywhere


def _pack_trees(units: list[_Unit], sizes: PassSizes) -> list[list[_Unit]]:
    groups, weights, everywhere = _grouped(units, sizes)
    passes, left = [], sorted(range(len(groups)), key=lambda index: -weights[index])
    while left:
        taken = _fill(left, weights, everywhere, sizes)
        passes.append([unit for index in taken for unit in groups[index]])
        left = [index for index in left if index not in taken]
    return passes


def _fill(left: list[int], weights: list[int], everywhere: int, sizes: PassSizes) -> list[int]:
    """The heaviest group, and those others with which its pass wastes least on filler and overhead."""
    base, rest = everywhere + weights[left[0]], left[1:]
    others = sum(weights[index] for index in rest)
    if base + others <= sizes.capacity:
        return left
    fitting = [index for index in rest if base + weights[index] <= sizes.capacity]
    if not fitting:
        return left[:1]
    candidates = fitting[:: -(-len(fitting) // _CANDIDATES)]
    # Bit n of reachable[i] is set if some of the first i candidates add up to n tokens.
    reachable = [1]
    for index in candidates:
        reachable.append(reachable[-1] | reachable[-1] << weights[index])

    def most_within(size: int) -> int:
        return (reachable[-1] & (2 << (min(size, sizes.capacity) - base)) - 1).bit_length() - 1

    def with_the_last(size: int) -> float:
        """The tokens of this pass and the next, filler included, if that one holds all the rest."""
        last = everywhere + others - most_within(size)
        return size + min((each for each in sizes.fixed if last <= each <= sizes.capacity), default=math.inf)

    def waste(size: int) -> float:
        return (size + _OVERHEAD * sizes.capacity) / (base + most_within(size))

    options = [size for size in sizes.fixed if base <= size <= sizes.capacity] or [sizes.capacity]
    best = min(options, key=lambda size: (with_the_last(size), waste(size)))
    taken, total = left[:1], most_within(best)
    for index, before in reversed(list(zip(candidates, reachable, strict=False))):
        if not before >> total & 1:
            taken.append(index)
            total -= weights[index]
    room = best - everywhere - sum(weights[index] for index in taken)
    for index in fitting:
        if weights[index] <= room and index not in taken:
            taken.append(index)
            room -= weights[index]
    return taken


def _group_by_length(units: list[_Unit], sizes: PassSizes) -> list[list[_Unit]]:
    """The runs of the sorted units that cost least in padded tokens and overhead."""

    def width(unit: _Unit) -> int:
        return _width(unit.sequences, sizes)

    units = sorted(units, key=width)
    best: list[tuple[float, int]] = [(0, 0)]  # for the first n units: the cost, and where their last pass starts
    for stop, widest in enumerate(map(width, units), 1):
        options: list[tuple[float, int]] = []
        rows = 0
        for start in reversed(range(stop)):
            rows += len(units[start].sequences)
            if options and rows * widest > sizes.capacity:
                break
            options.append((best[start][0] + rows * widest + 2 * _OVERHEAD * sizes.capacity, start))
        best.append(min(options))
    passes, stop = [], len(units)
    while stop:
        passes.append(units[best[stop][1] : stop])
        stop = best[stop][1]
    return passes
