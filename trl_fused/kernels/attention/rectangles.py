"""Cuts the bulk of long segments into rectangles of a few sizes.

cuDNN builds a plan for each new shape, and rows have new lengths at every step. So it gets only multiples of `GRANULE`
up to `LARGEST`, which also bounds its temporaries, and the Triton kernels take what is left over.
"""

from collections.abc import Iterable, Iterator, Sequence

from trl_fused.kernels.attention.types import BLOCK, Rectangle, Segment

SHORTEST = 4096  # of a segment that is worth it
GRANULE = 1024
LARGEST = 16384


def cut_rectangles(segments: Sequence[Segment]) -> list[Rectangle]:
    """Rectangles don't overlap. Those with the same queries follow one another, and others share no query."""
    rectangles = []
    for start, stop, ancestors in _chains(segments):
        if stop - start < SHORTEST:
            continue
        for queries in _pieces(start, stop):
            rectangles.append(Rectangle(*queries, *queries))
            for seen in _joined([*ancestors, (start, queries[0])]):
                rectangles += [Rectangle(*queries, *keys) for keys in _pieces(*seen)]
    return rectangles


def _chains(segments: Sequence[Segment]) -> list[Segment]:
    """Joins each segment with its first child, as the two are causal together."""
    chains: list[Segment] = []
    for start, stop, ancestors in sorted(segments, key=lambda segment: segment[:2]):
        if chains:
            first, last, above = chains[-1]
            if last == start and _joined(ancestors) == _joined([*above, (first, last)]):
                chains[-1] = (first, stop, above)
                continue
        chains.append((start, stop, ancestors))
    return chains


def _joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], stop)
        elif start < stop:
            joined.append((start, stop))
    return joined


def _pieces(start: int, stop: int) -> Iterator[tuple[int, int]]:
    start += -start % BLOCK
    while stop - start >= GRANULE:
        size = min(LARGEST, (stop - start) // GRANULE * GRANULE)
        yield start, start + size
        start += size
