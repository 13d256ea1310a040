"""Prefix trees in one row, for the tests of kernels."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st


class Tree(NamedTuple):
    paths: list  # for each token, the tokens from its root to itself
    segments: list

    @property
    def positions(self):
        return torch.tensor([len(path) - 1 for path in self.paths])

    @property
    def ends(self):
        ends = [0] * len(self.paths)
        for token, path in enumerate(self.paths):
            for ancestor in path:
                ends[ancestor] = token + 1
        return torch.tensor(ends, dtype=torch.int32)


def grow(runs, filler=0):
    """Each run (shared, new) keeps the first `shared` tokens of the sequence before it, and adds `new` ones."""
    paths, segments, path = [], [], []
    for shared, new in runs:
        path, ancestors = path[:shared], []
        for token in path:
            if ancestors and ancestors[-1][1] == token:
                ancestors[-1] = (ancestors[-1][0], token + 1)
            else:
                ancestors.append((token, token + 1))
        segments.append((len(paths), len(paths) + new, ancestors))
        for _ in range(new):
            path = [*path, len(paths)]
            paths.append(path)
    return Tree(paths + [[len(paths) + index] for index in range(filler)], segments)


def trees(longest=140, most=4):
    lengths = st.integers(1, longest) | st.sampled_from([63, 64, 65, 128, longest])
    runs = st.lists(st.tuples(st.just(0) | lengths | st.just(10**6), lengths), min_size=1, max_size=most)
    return st.builds(grow, runs, st.sampled_from([0, 1, 70]))
