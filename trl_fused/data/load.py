"""A user's file as a data set in TRL's format."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, IterableDataset, Json, List, Value, load_from_disk

from trl_fused.data.errors import RowError, show
from trl_fused.data.layouts import Converter, to_json
from trl_fused.data.messages import is_blank
from trl_fused.data.records import TABLE, Records, class_names, dataset_records, file_records
from trl_fused.data.rows import IMAGE_COLUMNS
from trl_fused.data.store import store

PLACE = "place"
TEXT_COLUMNS = ("prompt", "chosen", "rejected", "completion")

_PLAIN_MESSAGES = List({"role": Value("string"), "content": Value("string")})
# Tool calls and content parts differ from message to message; one Arrow type for all would fill them with nulls.
_JSON = Json()
_RICH_MESSAGES = List(_JSON)
_ROUNDED = (
    "A tool call or a template argument holds a decimal number that datasets reads back with a rounding error, as in "
    "0.30000000000000004 for 0.3, and the model will see it so. Write such numbers as strings to keep their digits."
)
_OTHER_FEATURES = {
    "label": Value("bool"),
    "tools": Value("string"),
    "chat_template_kwargs": _JSON,
    PLACE: Value("int64"),
}


def load_preferences(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    label_threshold: float | None = None,
    as_chat: bool = False,
) -> Dataset:
    """Read a file of preferences as `prompt`, `chosen` and `rejected`, or as `prompt`, `completion` and `label`.

    Args:
        path: A JSON, JSON Lines, CSV or TSV file, gzipped or not; a Parquet file; or a folder that `save_to_disk`
            wrote, whose `train` split is read if it has several.
        columns: TRL's name to the file's, such as `{"prompt": "question"}`.
        label_threshold: Read the labels as scores, desirable from this value up.
        as_chat: Make plain text a user's message and an assistant's answer, so that the chat template applies.

    Raises:
        ValueError: The file is broken or ambiguous. The message names the file, the line and the cause.
    """
    return read_path(Path(path), Options(columns, label_threshold, as_chat)).dataset


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `load_preferences`."""

    columns: Mapping[str, str] | None = None
    label_threshold: float | None = None
    as_chat: bool = False

    def converter(self, *, from_cells: bool = False) -> Converter:
        return Converter(self.columns, self.label_threshold, self.as_chat, from_cells=from_cells)


@dataclass(frozen=True)
class Loaded:
    """Converted rows, and what was found on the way."""

    placed: Dataset  # with a PLACE column: the line or row that each came from
    records: Records
    layout: str
    ignored_columns: list[str]
    blank_rows: int

    @property
    def dataset(self) -> Dataset:
        return self.placed.remove_columns(PLACE)


def saved_splits(folder: Path) -> dict[str, Dataset] | None:
    """The splits of a folder that `save_to_disk` wrote; None for any other folder."""
    if not any((folder / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        return None
    saved = load_from_disk(str(folder))
    return {"train": saved} if isinstance(saved, Dataset) else dict(saved)


def read_path(path: Path, options: Options) -> Loaded:
    path = path.expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder. Check the path; it is taken from {Path.cwd()}.")
    if not path.is_dir():
        if not path.is_file():
            raise ValueError(f"{path} is a pipe or a device. Save the rows to a file first.")
        return _read(file_records(path, options.converter().role), options)
    splits = saved_splits(path)
    if splits is None:
        raise ValueError(f"{path} is a folder that save_to_disk did not write. Pass one of the files in it.")
    if "train" not in splits and len(splits) != 1:
        raise ValueError(f"{path} has the splits {', '.join(splits)} and no train split. Pass the folder of one.")
    return read_dataset(splits["train"] if "train" in splits else next(iter(splits.values())), str(path), options)


def read_dataset(dataset: Dataset, name: str, options: Options) -> Loaded:
    return _read(dataset_records(dataset, name), options)


def read_stream(stream: IterableDataset, name: str, options: Options) -> IterableDataset:
    """Converts the first row now and the others as they are read."""
    convert, features = options.converter(), stream.features or {}

    def converted(raw: dict[str, Any], index: int) -> dict[str, Any]:
        try:
            return convert(raw | class_names(raw, features))
        except RowError as error:
            raise ValueError(f"{name}, row {index}: {error}") from None

    first = next(iter(stream), None)
    if first is None:
        raise ValueError(f"{name} has no rows.")
    converted(first, 0)
    # Every row needs the same keys, though only some rows may have tools or images.
    empty: dict[str | None, Any] = {"tools": None, "chat_template_kwargs": {}, "image": None, "images": []}
    defaults = {role: empty[role] for role in map(convert.role, first) if role in empty}
    return stream.map(lambda raw, index: defaults | converted(raw, index), with_indices=True, remove_columns=[*first])


class _Widened(Exception):
    """A row needs a column or a type that the rows before it did not."""


def _read(records: Records, options: Options) -> Loaded:
    # An Arrow file's types are fixed at its start. They can widen only a few times, so reading again is linear too.
    features = Features()
    while True:
        try:
            return _read_as(features, records, options)
        except _Widened:
            continue


def _read_as(features: Features, records: Records, options: Options) -> Loaded:
    convert, blank_rows = options.converter(from_cells=records.format == TABLE), 0
    images = {convert.role(column): feature for column, feature in records.features.items()}

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal blank_rows
        started, previous, before_on_line = False, None, 0
        for number, raw in records.read():
            previous, before_on_line = number, before_on_line + 1 if number == previous else 0
            if all(map(is_blank, raw.values())):
                blank_rows += 1
                continue
            try:
                row = convert(raw) | {PLACE: number}
                if _widen(features, row, images) and started:
                    raise _Widened
                yield _encode(row, features)
            except RowError as error:
                raise records.error(number, error, before_on_line) from None
            started = True

    remaining = rows()
    first = next(remaining, None)
    if first is None:
        raise ValueError(f"{records.name} has no rows.")
    placed = store(chain([first], remaining), features)
    return Loaded(placed, records, convert.layout, list(convert.ignored), blank_rows)


def _widen(features: Features, row: dict[str, Any], images: Mapping[str | None, Any]) -> bool:
    """Adds to `features` what the row needs; whether there was anything."""
    needed: dict[str, Any] = {}
    for column, value in row.items():
        if column in TEXT_COLUMNS and isinstance(value, list):
            if any(len(message) > 2 or not isinstance(message["content"], str) for message in value):
                # TRL compares and joins the columns' messages, so all are stored in one way.
                needed |= {c: _RICH_MESSAGES for c in TEXT_COLUMNS if c in row and features.get(c) != _RICH_MESSAGES}
            elif column not in features:
                needed.setdefault(column, _PLAIN_MESSAGES)
        elif column not in features:
            if column in IMAGE_COLUMNS and column not in images:
                raise RowError(
                    f"the row has an {column} column. Images are read from Parquet files and saved data sets only; "
                    "build one with datasets.Image, or remove the column."
                )
            needed[column] = images[column] if column in IMAGE_COLUMNS else _OTHER_FEATURES.get(column, Value("string"))
    for column in row if needed else ():
        if column in needed:
            features[column] = needed[column]
    return bool(needed)


def _encode(row: dict[str, Any], features: Features) -> dict[str, Any]:
    if features["prompt"] is _RICH_MESSAGES:
        row |= {column: [_stored_json(message) for message in row[column]] for column in TEXT_COLUMNS if column in row}
    if "chat_template_kwargs" in features:  # TRL unpacks it, so no row may have a null
        row["chat_template_kwargs"] = _stored_json(row.get("chat_template_kwargs", {}))
    if "images" in features:
        row.setdefault("images", [])
    return row


def _stored_json(value: Any) -> str:
    text = to_json(value)
    try:
        stored = _JSON.decode_example(text)
    except ValueError as error:  # an integer past 64 bits, say; it would otherwise fail in the middle of tokenizing
        raise RowError(f"{show(value)} has a value that datasets cannot store ({error}). Put it in quotes.") from None
    if stored != value:
        warnings.warn(_ROUNDED, UserWarning, stacklevel=1)
    return text
