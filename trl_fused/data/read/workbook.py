"""The records of an Excel workbook."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trl_fused.data.errors import FileError, RowError, show, show_columns
from trl_fused.data.limits import MAX_ROW_SIZE, MAX_WORKBOOK_SIZE, TOO_LARGE
from trl_fused.data.options import Options
from trl_fused.data.read.records import Numbered, damaged
from trl_fused.data.read.table import HEADER_WITHIN, Header, is_header, names_in, no_header

# What openpyxl lets through from a broken archive or broken XML.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError, LookupError, TypeError, ValueError)

_LINE_BREAK = re.compile(r"(_x000D_|\r)\n?")  # openpyxl leaves the escape of a carriage return as it is

_Rows = Iterator[tuple[int, list[Any]]]


class _Refused(Exception):
    """The workbook is whole, but can't be read as asked."""


def workbook_rows(path: Path, sheet: str | None, options: Options) -> Numbered:
    """Reads the sheet of that name, or else the one visible sheet that has a header."""
    import openpyxl  # takes a while to import, and few files need it

    try:
        with path.open("rb") as file:
            _check_archive(zipfile.ZipFile(file))
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles that it doesn't keep
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield from _records(_pick(book.worksheets, sheet, options), options)
    except _Refused as error:
        raise ValueError(f"{path} {error}") from None
    except _DAMAGE as error:
        raise damaged(path, error) from None


def _check_archive(archive: zipfile.ZipFile) -> None:
    if "[Content_Types].xml" not in archive.namelist():
        raise _Refused("is a zip archive, or a spreadsheet that is not Excel's. Unpack it, or save it as .xlsx.")
    if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_SIZE:
        raise _Refused(f"unpacks to more than the limit of {MAX_WORKBOOK_SIZE // 2**20} MiB. Save it as 'CSV UTF-8'.")


def _pick(sheets: list[Any], title: str | None, options: Options) -> Any:
    if title is not None:
        if named := [sheet for sheet in sheets if sheet.title.casefold() == title.casefold()]:
            return named[0]
        raise _Refused(f"has the sheets {show_columns(s.title for s in sheets)}, not {show(title)}. Name one of them.")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    tables = [s for s in visible if any(is_header(names_in(r), options) for _, r in islice(_rows(s), HEADER_WITHIN))]
    if len(tables) > 1:
        raise _Refused(
            f"has rows in the sheets {show_columns(s.title for s in tables)}. Name one after the file's name, as in "
            f"book.xlsx#{tables[0].title}."
        )
    return (tables or visible)[0]


def _records(sheet: Any, options: Options) -> Numbered:
    rows = _rows(sheet)
    widest: tuple[int, list[str]] = (1, [])
    for number, cells in islice(rows, HEADER_WITHIN):
        if is_header(names := names_in(cells), options):
            break
        widest = max(widest, (number, names), key=lambda each: len(each[1]))
    else:
        if widest[1]:
            yield widest[0], no_header(widest[1])
        return
    try:
        header = Header(names, options)
    except RowError as error:
        yield number, error
        return
    for number, cells in rows:
        if sum(len(cell) for cell in cells if isinstance(cell, str)) > MAX_ROW_SIZE:
            yield number, FileError(TOO_LARGE)
        yield number, {} if header.is_filler(cells) else header.record(cells + [""] * (len(names) - len(cells)))


def _rows(sheet: Any) -> _Rows:
    def value(cell: Any) -> Any:
        """Text, where the sheet shows the value as it is stored. Dates and formatted numbers can't be answers."""
        if cell.value is None:
            return ""
        if cell.data_type == "e":  # #N/A and its like
            return float("nan")
        if isinstance(cell.value, str):
            return _LINE_BREAK.sub("\n", cell.value)
        if cell.data_type != "n":
            return cell.value
        if isinstance(cell.value, int) and cell.number_format in ("General", "@", "0"):
            return str(cell.value)
        return f"{cell.value:.15g}" if cell.number_format in ("General", "@") else float(cell.value)

    sheet.reset_dimensions()  # some programs record too small a range, and the rows past it would be lost
    return enumerate(([value(cell) for cell in row] for row in sheet.iter_rows()), 1)
