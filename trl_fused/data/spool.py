"""Rows that wait on disk, so that memory doesn't grow with them."""

import pickle
from array import array
from collections.abc import Iterator
from typing import IO, Any


class Spool:
    """A list in a scratch file. Append everything before reading anything."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, item: Any) -> None:
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(item)))

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._offsets[index])
        return pickle.loads(self._file.read(self._offsets[index + 1] - self._offsets[index]))

    def batches(self, most_items: int, most_bytes: int) -> Iterator[list[Any]]:
        start = 0
        for end in range(1, len(self) + 1):
            if end in (len(self), start + most_items) or self._offsets[end] - self._offsets[start] > most_bytes:
                yield [self[index] for index in range(start, end)]
                start = end
