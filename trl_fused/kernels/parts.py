"""Work on many tensors, in parts that are worth a launch and take little memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


def up_to(most: int, items: Iterable[_T], size_of: Callable[[_T], int]) -> Iterator[list[_T]]:
    """In their order. An item that is larger than `most` stands alone."""
    part: list[_T] = []
    size = 0
    for item in items:
        if part and size + size_of(item) > most:
            yield part
            part, size = [], 0
        part.append(item)
        size += size_of(item)
    if part:
        yield part
