"""Reads the rows of a CSV or TSV file, one at a time. Cells are text; nothing is taken for a number or a date."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TextIO

from trl_fused.data.errors import RowError, show, show_columns
from trl_fused.data.limits import MAX_ROW_SIZE, TOO_LARGE, check_depth
from trl_fused.data.text_file import check_encoding, has_surrogates

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_RULE = re.compile(r"\s*(-{3,}|={3,})\s*")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class TableRows:
    """Iterates over the rows under the header. `line` is where the row being read starts.

    Args:
        file: The text.
        role: What a column of this name holds, if anything that is read.
    """

    def __init__(self, file: TextIO, role: Callable[[str], str | None]) -> None:
        self.line = 1
        self._file = file
        self._role = role
        self._lines_read = 0
        self._row_size = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # The limit is the process's; it is only ever raised, which harms no other reader.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
        lines = self._lines()
        header, separator, spaced = self._find_header(lines)
        if not header:
            return
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
        used = {name for name in header if self._role(name)}
        width = 0
        while True:
            self._start_row()
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise RowError(
                    f"a quote is not closed or not doubled ({error}). Put the cell in quotes and write each quote "
                    'inside it as "".'
                ) from None
            if cells is None:
                return
            filled = [cell for cell in cells if cell.strip()]
            is_rule = len(filled) >= len(used) and all(map(_RULE.fullmatch, filled))
            if not filled or is_rule or [cell.strip("\ufeff ") for cell in cells[: len(header)]] == header:
                yield {}
                continue
            fits = len(cells) >= len(header) and not any(cell.strip() for cell in cells[len(header) :])
            # Spare empty cells are padding only if every row has them; in one row, a separator shifted its cells.
            width = width or len(cells)
            if not fits or len(cells) != width:
                other = f"the rows before it have {width}" if fits else f"the header has {len(header)}"
                raise RowError(
                    f"the row has {len(cells)} {'cell' if len(cells) == 1 else 'cells'} and {other}. Put quotes "
                    f"around a cell that holds {separator!r} or a line break, or remove the row."
                )
            row = {name: _cell(name, cell) if name in used else cell for name, cell in zip(header, cells, strict=False)}
            row.pop("", None)
            yield row

    def _start_row(self) -> None:
        self.line, self._row_size = self._lines_read + 1, 0

    def _lines(self) -> Iterator[str]:
        while line := self._file.readline(MAX_ROW_SIZE + 1):
            self._lines_read += 1
            self._row_size += len(line)
            if self._row_size > MAX_ROW_SIZE:
                raise RowError(TOO_LARGE)
            check_encoding(line)
            yield line

    def _find_header(self, lines: Iterator[str]) -> tuple[list[str], str, bool]:
        """The first line that names two known columns; its separator; whether a space follows each separator."""
        widest: tuple[int, list[str]] = (1, [])
        for line in islice(lines, _HEADER_WITHIN):
            for separator in _SEPARATORS:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                names = [cell.strip() for cell in cells]
                while names and not names[-1]:
                    names.pop()
                known = [name for name in names if self._role(name)]
                if len(known) >= 2:
                    if twice := [name for name in known if known.count(name) > 1]:
                        raise RowError(f"the column {show(twice[0])} appears twice. Keep one.")
                    return names, separator, line.count(separator + " ") >= len(names) - 1
                if len(names) > len(widest[1]):
                    widest = self.line, names
            self._start_row()
        if not widest[1]:
            return [], "", False
        self.line = widest[0]
        raise RowError(
            f"found no header in the first {_HEADER_WITHIN} lines; this line has {show_columns(widest[1])}. Name the "
            "columns prompt, chosen and rejected, or prompt, completion and label, or map yours with --prompt_column "
            "and its like (columns in load_preferences)."
        )


def _cell(name: str, text: str) -> Any:
    """Text, unless it is a list of messages as JSON or as Python prints it, which is how pandas exports one."""
    if not _MESSAGES.match(text):
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
            check_depth(value)
            if has_surrogates(json.dumps(value, ensure_ascii=False)):
                break
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        is_chat = all(isinstance(item, dict) and ("role" in item or "from" in item) for item in value)
        return value if is_chat else text
    if re.search(r"""["'](role|from)["']\s*:""", text):
        raise RowError(f"{show(name)} starts like a list of messages but is not valid JSON: {show(text)}. Correct it.")
    return text
