"""From paths and globs to the reader of each file."""

import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from datasets import Dataset, load_from_disk

from trl_fused.data.options import Options
from trl_fused.data.read.arrow import dataset_records, parquet_records
from trl_fused.data.read.csv_rows import csv_rows
from trl_fused.data.read.json_rows import json_rows
from trl_fused.data.read.records import TABLE, WORKBOOK, Numbered, Records, damaged
from trl_fused.data.read.text_file import open_text
from trl_fused.data.read.workbook import workbook_rows

_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError)
_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "a spreadsheet in Excel's old format, or one with a password. Save it as a plain .xlsx",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"\xff\xff\xff\xff": "an Arrow file. Pass the folder that save_to_disk wrote",
}
_SHEET = re.compile(r"(.+\.xls[xm])#(.+)", re.IGNORECASE)


def is_pattern(name: str) -> bool:
    """Whether a name is a glob, or names a workbook's sheet."""
    return glob.escape(name) != name or _SHEET.fullmatch(name) is not None


def find_records(names: Iterable[str | os.PathLike[str]], options: Options) -> list[Records]:
    """The records of each file or saved data set, in the order given. A glob's matches are sorted."""
    found = []
    for name in (os.path.expanduser(name) for name in names):
        sheet = None
        if not os.path.exists(name) and (match := _SHEET.fullmatch(name)):
            name, sheet = match.groups()
        paths = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        # Excel leaves a lock file beside an open workbook, and `**` matches folders too.
        paths = [p for p in paths if p == name or not (Path(p).name.startswith("~$") or _is_plain_folder(Path(p)))]
        if not paths:
            raise FileNotFoundError(f"{name}: no such file or folder. Check the path; it is taken from {Path.cwd()}.")
        found += [_folder(path) if path.is_dir() else _file(path, sheet, options) for path in map(Path, paths)]
    if not found:
        raise ValueError("The list of files is empty. Name at least one.")
    return found


def saved_splits(folder: Path) -> dict[str, Dataset] | None:
    """The splits of a folder that `save_to_disk` wrote; None for any other folder."""
    if _is_plain_folder(folder):
        return None
    saved = load_from_disk(str(folder))
    return {"train": saved} if isinstance(saved, Dataset) else dict(saved)


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json"))


def _folder(path: Path) -> Records:
    splits = saved_splits(path)
    if splits is None:
        raise ValueError(
            f"{path} is a folder that save_to_disk did not write. Pass files in it, such as '{path / '*.jsonl'}'."
        )
    if "train" not in splits and len(splits) != 1:
        raise ValueError(f"{path} has the splits {', '.join(splits)} and no train split. Pass the folder of one.")
    return dataset_records(splits["train"] if "train" in splits else next(iter(splits.values())), str(path))


def _file(path: Path, sheet: str | None, options: Options) -> Records:
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device. Save the rows to a file first.")
    with path.open("rb") as file:
        magic = file.read(8)
    if magic.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return parquet_records(path)
    for start, what in _NOT_READ.items():
        if magic.startswith(start):
            raise ValueError(f"{path} is {what}.")
    if magic.startswith(b"PK\x03\x04") or sheet is not None:
        return Records(f"{path}#{sheet}" if sheet else str(path), WORKBOOK, "row", workbook_rows(path, sheet, options))
    return _text_file(path, magic.startswith(b"\x1f\x8b"), options)


def _text_file(path: Path, gzipped: bool, options: Options) -> Records:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with open_text(path, gzipped) as file:
            start = file.read(1024).lstrip()[:1]
    except _DAMAGE as error:
        raise damaged(path, error) from None
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and start in ("{", "["))

    def numbered() -> Numbered:
        try:
            with open_text(path, gzipped) as file:
                yield from json_rows(file) if is_json else csv_rows(file, options)
        except _DAMAGE as error:
            raise damaged(path, error) from None

    return Records(str(path), "JSON" if is_json else TABLE, "line", numbered())
