"""The records of a CSV or TSV file. Cells are text; nothing is taken for a number or a date."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import IO

from trl_fused.data.errors import FileError, RowError
from trl_fused.data.limits import MAX_BLANK_SIZE, MAX_ROW_SIZE, TOO_BLANK, TOO_LARGE
from trl_fused.data.options import Options
from trl_fused.data.read.records import Numbered, Record
from trl_fused.data.read.table import HEADER_WITHIN, Header, is_header, names_in, no_header
from trl_fused.data.read.text_file import check_encoding

_SEPARATORS = ",;\t|"
_BLOCK = 2**16


def csv_rows(file: IO[str], options: Options) -> Numbered:
    # The limit is the process's; it is only ever raised, which harms no other reader.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    line, size, blanks = 1, 0, 0  # where the row being read starts, its characters, and the blank ones before it

    def lines() -> Iterator[str]:
        nonlocal size
        while block := file.read(_BLOCK) + file.readline(MAX_ROW_SIZE):
            for text in io.StringIO(block):
                size += len(text)
                if size > MAX_ROW_SIZE:
                    raise FileError(TOO_LARGE)
                yield text

    unread = lines()
    try:
        widest: tuple[int, list[str]] = (1, [])
        for text in islice(unread, HEADER_WITHIN):
            check_encoding(text)
            splits = {s: names_in(next(csv.reader([text], delimiter=s, skipinitialspace=True))) for s in _SEPARATORS}
            if separator := next((s for s, names in splits.items() if is_header(names, options)), None):
                break
            widest = max(widest, *((line, names) for names in splits.values()), key=lambda each: len(each[1]))
            line, size = line + 1, 0
        else:
            if widest[1]:
                yield widest[0], no_header(widest[1])
            return
        header = Header(splits[separator], options)
        spaced = text.count(separator + " ") >= len(header.names) - 1
        reader = csv.reader(unread, delimiter=separator, skipinitialspace=spaced, strict=True)
        first_line = line = line + 1
        size = width = 0
        for cells in reader:
            if header.is_filler(cells):
                blanks += size
                yield line, {} if blanks <= MAX_BLANK_SIZE else FileError(TOO_BLANK)
            else:
                record, blanks = _record(cells, header, separator, width), 0
                width = width or (len(cells) if isinstance(record, dict) else 0)
                yield line, record
            line, size = first_line + reader.line_num, 0
    except csv.Error as error:
        advice = 'Put the cell in quotes and write each quote inside it as "".'
        yield line, FileError(f"a quote is not closed or not doubled ({error}). {advice}")
    except RowError as error:
        yield line, FileError(str(error))


def _record(cells: list[str], header: Header, separator: str, width: int) -> Record | RowError:
    """`width` is the number of cells in the rows before, or 0."""
    try:
        check_encoding("".join(cells))
    except RowError as error:
        return error
    named = len(header.names)
    fits = len(cells) >= named and not "".join(cells[named:]).strip()
    if fits and width in (0, len(cells)):
        return header.record(cells)
    # Spare empty cells are padding only if every row has them. Otherwise a separator has shifted the cells of this
    # row or, if they are the wider ones, of the rows before it.
    other = f"the rows before it have {width}" if fits else f"the header has {named}"
    return (FileError if fits and len(cells) < width else RowError)(
        f"the row has {len(cells)} {'cell' if len(cells) == 1 else 'cells'} and {other}. Put quotes around a cell "
        f"that holds {separator!r} or a line break, or remove the row."
    )
