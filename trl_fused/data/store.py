"""Writes converted rows to an Arrow file in the cache of `datasets`, so that memory doesn't grow with them."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, Json, List, config

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 2**24


def store(rows: Iterable[dict[str, Any]], features: Features) -> Dataset:
    """The rows as a memory-mapped data set. Values of a `Json` feature must be JSON text already.

    The file is named after its content. So it is never stale, processes that load one file together agree on it, and
    what is mapped from it, such as its tokens, is found in the cache by the next run.
    """
    cache = Path(config.HF_DATASETS_CACHE) / "trl_fused"
    cache.mkdir(parents=True, exist_ok=True)
    schema = features.arrow_schema
    stored = pa.schema([(column, _storage_type(feature)) for column, feature in features.items()])
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        written = Path(scratch) / "rows.arrow"
        with pa.OSFile(str(written), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for batch in _batches(rows):
                writer.write_table(pa.Table.from_pylist(batch, stored).cast(schema))
        with written.open("rb") as file:
            target = cache / hashlib.file_digest(file, "sha256").hexdigest()[:32] / "rows.arrow"
        target.parent.mkdir(exist_ok=True)
        if not target.exists():
            written.replace(target)
    return Dataset.from_file(str(target))


def _storage_type(feature: Any) -> pa.DataType:
    if isinstance(feature, Json):
        return pa.string()
    if isinstance(feature, List) and isinstance(feature.feature, Json):
        return pa.list_(pa.string())
    return Features(column=feature).arrow_schema.field(0).type


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += _size(row)
        if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 0
