"""Finds a table's header, and names the cells under it. Serves CSV files and workbooks alike."""

import re
from collections.abc import Sequence
from typing import Any

from trl_fused.data.errors import FileError, show, show_columns
from trl_fused.data.options import Options
from trl_fused.data.read.records import Record

HEADER_WITHIN = 50  # lines

_RULE = re.compile(r"\s*(-{3,}|={3,})\s*")


def names_in(cells: Sequence[Any]) -> list[str]:
    names = [str(cell).strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def is_header(names: list[str], options: Options) -> bool:
    return sum(map(options.knows, names)) >= 2


def no_header(widest: list[str]) -> FileError:
    return FileError(
        f"found no header in the first {HEADER_WITHIN} lines; this line has {show_columns(widest)}. Name the columns "
        "prompt, chosen and rejected, or prompt, completion and label, or map yours with --prompt_column and its like "
        "(columns in load_preferences)."
    )


class Header:
    def __init__(self, names: list[str], options: Options) -> None:
        self.names = names
        self._read = sum(map(options.reads, names))
        # Two columns of one name do no harm unless that name is read, so the error waits in the cell.
        self._repeated = {
            name: FileError(f"the column {show(name)} appears twice. Keep one.")
            for name in {name for name in names if options.knows(name) or name in options.keep_columns}
            if names.count(name) > 1
        }
        for name, error in self._repeated.items():
            if options.reads(name):
                raise error

    def is_filler(self, cells: Sequence[Any]) -> bool:
        """Whether a row is blank, a rule, or the header again."""
        filled = [text for text in map(str, cells) if text.strip()]
        if not filled or (len(filled) >= self._read and all(map(_RULE.fullmatch, filled))):
            return True
        return [str(cell).strip("\ufeff ") for cell in cells[: len(self.names)]] == self.names

    def record(self, cells: Sequence[Any]) -> Record:
        record = dict(zip(self.names, cells, strict=False)) | self._repeated
        record.pop("", None)
        return record
