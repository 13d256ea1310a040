"""What the back ends of attention are given, and what they return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trl_fused.compat import dynamo

BLOCK = 64  # tokens

# A run of tokens (start, stop, ancestors). It is causal on itself, and sees all of each ancestor's (start, stop).
Segment = tuple[int, int, Sequence[tuple[int, int]]]


@dataclass(frozen=True)
class Visibility:
    """Which keys each of a row's T queries sees, by token and by N blocks of tokens.

    `order` lists the key blocks of each query block, then the query blocks of each key block. A list has four parts,
    which end at `bounds`: wholly visible blocks in a rectangle, other wholly visible ones, partly visible ones outside
    the rectangles, and partly visible ones in a rectangle. So one list serves with and without a long-segment back end.
    """

    ends: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    order: Tensor  # [2 * N * N] int16
    bounds: Tensor  # [2 * N * 4] int32
    rectangles: Tensor | None  # [R * 4] on the host. As numbers, they would make the compiler start anew for each row.
    window: int | None

    @property
    def long(self) -> bool:
        """Whether the row has segments for which a long-segment back end pays."""
        return self.rectangles is not None

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Which of the places `queries` [Q, 1] sees which of `keys` [K]."""
        visible = (keys <= queries) & (queries < self.ends[keys])
        if self.window is not None:
            visible &= self.positions[queries] - self.positions[keys] < self.window
        return visible


class Rectangle(NamedTuple):
    """Whole blocks of the score matrix. It is causal if its queries are its keys, and wholly visible otherwise."""

    query_start: int
    query_stop: int
    key_start: int
    key_stop: int

    @property
    def queries(self) -> slice:
        return slice(self.query_start, self.query_stop)

    @property
    def keys(self) -> slice:
        return slice(self.key_start, self.key_stop)

    @property
    def causal(self) -> bool:
        return self.query_start == self.key_start


class Problem(NamedTuple):
    """The inputs of one call."""

    query: Tensor  # [T, heads, D]
    key: Tensor  # [T, key heads, D]
    value: Tensor  # [T, key heads, Dv]
    sinks: Tensor | None  # [heads]
    visibility: Visibility
    scale: float
    softcap: float | None


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    delta: Tensor  # [heads, T] the product of each output with its gradient


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def mark_dynamic(visibility: Visibility) -> None:
    """Lets code that is compiled for this row serve rows of any length."""
    for part in (visibility.ends, visibility.positions, visibility.order, visibility.bounds, visibility.rectangles):
        if part is not None:
            dynamo.mark_dynamic(part, 0)
