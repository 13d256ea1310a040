"""What the datasets library keeps private."""

from collections.abc import Sequence

import pyarrow as pa
from datasets import Dataset


def narrow_columns(rows: Dataset, names: Sequence[str]) -> pa.Table:
    """Whole and in memory. After a `select`, the library's own reading makes a slice of each row."""
    table = rows.data.table.select(names)
    return table if rows._indices is None else table.take(rows._indices.column(0))
