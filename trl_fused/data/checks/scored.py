"""Runs the template check over a trainer's tokenized data set."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import pyarrow as pa
from datasets import Dataset, IterableDataset

from trl_fused.data.checks.rows import HEAD
from trl_fused.data.checks.template import FAULTS, TemplateCheck, describe
from trl_fused.data.checks.tokenize import SIDES, Tokens
from trl_fused.data.checks.tokens import ROW_NUMBER, id_lists
from trl_fused.data.errors import Tally

_BATCH = 256


def split_tokens(row: Mapping[str, Any], answer: str) -> Tokens:
    """From a row of DPO or KTO."""
    return Tokens(row["prompt_ids"], row[f"{answer}_ids"])


def check_scored(
    dataset: Dataset | IterableDataset,
    name: str,
    processing_class: Any,
    read_tokens: Callable[[Mapping[str, Any], str], Tokens] = split_tokens,
) -> None:
    """Warn once of each way in which the rows' tokens differ from what the rows say. Of a stream, the first are read.

    Args:
        dataset: Rows with an explicit prompt, their tokens and `ROW_NUMBER`.
        name: What messages call the data set, such as `"train"`.
        processing_class: The tokenizer, or a processor that has one.
        read_tokens: Gives a row's tokens for `"chosen"`, `"rejected"` or `"completion"`.
    """
    rows = _rows(dataset) if isinstance(dataset, Dataset) else islice(dataset, HEAD)
    numbers: dict[str, set[int]] = defaultdict(set)  # KTO shuffles the rows, and makes two of a pair
    check = None
    for row in rows:
        answers = SIDES if "chosen" in row else ("completion",)
        check = check or TemplateCheck(processing_class, answers)
        for fault in check(row, [read_tokens(row, answer) for answer in answers]):
            numbers[fault].add(row[ROW_NUMBER])
    rows_meant = "rows" if isinstance(dataset, Dataset) else "first rows"
    for fault in filter(numbers.get, FAULTS):
        tally = Tally()
        for number in sorted(numbers[fault]):
            tally.add(number)
        among = f"in {tally.count:,} of the {name} dataset's {rows_meant} ({tally.named()})"
        warnings.warn(describe(fault, among), UserWarning, stacklevel=2)


def _rows(dataset: Dataset) -> Iterator[dict[str, Any]]:
    columns = dataset.column_names
    said = [column for column in ("prompt", *SIDES, "completion", "tools", ROW_NUMBER) if column in columns]
    ids = [c for c in columns if c.startswith(("prompt", *SIDES, "completion")) and c.endswith(("_ids", "_labels"))]
    texts = dataset.select_columns(said).with_format(None).iter(_BATCH)
    tables = dataset.select_columns(ids).with_format("arrow").iter(_BATCH)
    for batch, table in zip(texts, tables, strict=True):
        batch |= {column: id_lists(table[column]) for column in ids if pa.types.is_list(table[column].type)}
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
