"""A file or a data set as raw rows, each with its place."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, Features, Json

from trl_fused.data.errors import RowError
from trl_fused.data.json_rows import JsonRows
from trl_fused.data.limits import MAX_ROW_SIZE, TOO_LARGE
from trl_fused.data.rows import IMAGE_COLUMNS
from trl_fused.data.table_rows import TableRows
from trl_fused.data.text_file import open_text

TABLE = "CSV or TSV"

_BATCH = 256
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError)
_NOT_READ = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as 'CSV UTF-8', or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as 'CSV UTF-8'",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"\xff\xff\xff\xff": "an Arrow file. Pass the folder that save_to_disk wrote",
}


@dataclass(frozen=True)
class Records:
    """Raw rows that can be read more than once."""

    name: str
    format: str
    unit: str  # what a row's number counts: "line" (from 1) or "row" (from 0)
    read: Callable[[], Iterator[tuple[int, dict[str, Any]]]]
    features: Features = field(default_factory=Features)  # empty for a text file

    def error(self, number: int, cause: object, rows_before_on_line: int = 0) -> ValueError:
        # A JSON array may be a single line.
        item = f" (item {rows_before_on_line + 1} on it)" if rows_before_on_line else ""
        return ValueError(f"{self.name}, {self.unit} {number}{item}: {cause}")


def file_records(path: Path, role: Callable[[str], str | None]) -> Records:
    """The rows of a JSON, JSON Lines, CSV, TSV or Parquet file. `role` recognises the names in a table's header."""
    with path.open("rb") as file:
        magic = file.read(8)
    if magic.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return _parquet_records(path)
    for start, what in _NOT_READ.items():
        if magic.startswith(start):
            raise ValueError(f"{path} is {what}.")
    is_json = _is_json(path)

    def read() -> Iterator[tuple[int, dict[str, Any]]]:
        with open_text(path) as file:
            rows = JsonRows(file) if is_json else TableRows(file, role)
            line = on_line = 0
            try:
                for row in rows:
                    line, on_line = rows.line, on_line + 1 if rows.line == line else 1
                    yield line, row
            except RowError as error:
                raise records.error(rows.line, error, on_line if rows.line == line else 0) from None
            except _DAMAGE as error:
                raise _damaged(path, error) from None

    records = Records(str(path), "JSON" if is_json else TABLE, "line", read)
    return records


def dataset_records(dataset: Dataset, name: str) -> Records:
    return _arrow_records(name, "datasets", dataset.features, lambda: dataset.with_format("arrow").iter(_BATCH))


def _damaged(path: object, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged or cut short ({error}). Copy or export it again.")


def _is_json(path: Path) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with open_text(path) as file:
            start = file.read(1024).lstrip()
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    return suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and start[:1] in ("{", "["))


def _parquet_records(path: Path) -> Records:
    def tables() -> Iterator[pa.Table]:
        try:
            # Without a buffer size, a whole row group is read at once; a file may be one group.
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                for batch in file.iter_batches(_BATCH, use_threads=False):
                    yield pa.Table.from_batches([batch])
        except (pa.ArrowException, OSError) as error:
            raise _damaged(path, error) from None

    try:
        schema = pq.read_schema(path)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from None
    features = Features()
    for column in schema:
        try:
            features |= Features.from_arrow_schema(pa.schema([column], schema.metadata))
        except ValueError:  # a type that `datasets` lacks, such as a map, is read as Arrow gives it
            continue
    return _arrow_records(str(path), "Parquet", Features(features), tables)


def _arrow_records(name: str, format: str, features: Features, tables: Callable[[], Iterator[pa.Table]]) -> Records:
    decoded = Features({column: f for column, f in features.items() if _holds_json(f)})

    def read() -> Iterator[tuple[int, dict[str, Any]]]:
        number = 0
        for table in tables():
            text = table.drop_columns([c for c in table.column_names if c.strip().casefold() in IMAGE_COLUMNS])
            for index in range(len(text)) if text.nbytes > MAX_ROW_SIZE else ():
                if text.slice(index, 1).nbytes > MAX_ROW_SIZE:
                    raise records.error(number + index, TOO_LARGE)
            for row in table.to_pylist():
                if decoded:
                    row |= decoded.decode_example({column: row[column] for column in decoded})
                yield number, row | class_names(row, features)
                number += 1

    records = Records(name, format, "row", read, features)
    return records


def class_names(row: dict[str, Any], features: Features) -> dict[str, str | None]:
    """A row's `ClassLabel` values by name: class 0 may well be the one called "good"."""
    return {
        column: feature.names[row[column]] if row[column] >= 0 else None
        for column, feature in features.items()
        if isinstance(feature, ClassLabel) and row[column] is not None
    }


def _holds_json(feature: Any) -> bool:
    """Whether values are stored as JSON text somewhere inside. Images and sound stay as they are stored."""
    if isinstance(feature, dict):
        return any(map(_holds_json, feature.values()))
    return isinstance(feature, Json) or (hasattr(feature, "feature") and _holds_json(feature.feature))
