"""Checks on a trainer's data set, after it is tokenized."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from trl_fused.tokens.branches import kept_part
from trl_fused.tokens.errors import Tally

HEAD = 256  # the rows of a stream that are checked at the start
ROW_NUMBER = "trl_fused_row_number"
"""An optional column of tokenized rows: each row's index in the data set that the user passed."""

_BATCH = 1000


def token_columns(dataset: Dataset) -> list[str]:
    """Those that are named and typed like tokens. A user's own `doc_ids` may hold anything."""
    items = {each.name: getattr(each.type, "value_type", pa.null()) for each in dataset.features.arrow_schema}
    return [
        name
        for name in dataset.column_names
        if name.endswith(("_ids", "_turns", "_forks")) and pa.types.is_integer(items[name])
    ]


def check_tokens(
    dataset: Dataset,
    name: str,
    *,
    rows_before: int,
    max_length: int | None,
    truncation_mode: str,
    vocab_size: int | None,
    why_dropped: str,
) -> None:
    """Warn of dropped rows and of pairs that cannot be told apart; refuse ids that the model does not have.

    Args:
        dataset: `prompt_ids` with `chosen_ids` and `rejected_ids` or with `completion_ids`, not yet truncated, less
            the rows whose prompt fills `max_length`.
        name: What messages call the data set, such as `"train"`.
        rows_before: The number of rows before any was dropped.
        max_length: The length that a prompt and its answer are cut to.
        truncation_mode: `"keep_start"` or `"keep_end"`.
        vocab_size: The number of tokens that the model has; `None` leaves the upper bound unchecked.
        why_dropped: `Rules.why_dropped`.
    """
    if truncation_mode not in ("keep_start", "keep_end"):
        raise ValueError(f"truncation_mode is {truncation_mode!r}. Use 'keep_start' or 'keep_end'.")
    if rows_before == 0:
        raise ValueError(f"The {name} dataset has no rows.")
    if len(dataset) == 0:
        raise ValueError(
            f"The {name} dataset has no rows left: in all {rows_before}, {why_dropped}. Raise max_length or shorten "
            "the rows."
        )
    paired = "chosen_ids" in dataset.column_names
    columns = ["prompt_ids", *(["chosen_ids", "rejected_ids"] if paired else ["completion_ids"])]
    numbered = ROW_NUMBER in dataset.column_names
    kept = kept_part(max_length, truncation_mode)

    identical, by_truncation = Tally(), 0
    tables = dataset.select_columns(columns + [ROW_NUMBER] * numbered).with_format("arrow").iter(_BATCH)
    for batch, table in enumerate(each.combine_chunks() for each in tables):
        numbers = table[ROW_NUMBER].to_numpy() if numbered else np.arange(len(table)) + batch * _BATCH
        for column in columns:
            check_ids(table[column].combine_chunks(), column, numbers, name, vocab_size)
        if not paired:
            continue
        alike = _equally_long(table, max_length)
        sides = (table[column].take(alike).to_pylist() for column in columns)
        for number, prompt, chosen, rejected in zip(numbers[alike].tolist(), *sides, strict=True):
            if (prompt + chosen)[kept] == (prompt + rejected)[kept]:
                identical.add(number)
                by_truncation += chosen != rejected

    if len(dataset) < rows_before:
        warnings.warn(
            f"Dropped {rows_before - len(dataset)} of {rows_before} rows of the {name} dataset: {why_dropped}. Raise "
            "max_length to keep them.",
            UserWarning,
            stacklevel=2,
        )
    if identical.count:
        remedy = "Remove them."
        if by_truncation:
            remedy = f"The cut at max_length={max_length} causes {by_truncation} of them; raise it or remove the rows."
        warnings.warn(
            f"The {name} dataset has identical chosen and rejected answers in {identical.count} of its rows "
            f"({identical.named()}), which teach no preference. {remedy}",
            UserWarning,
            stacklevel=2,
        )


def too_long(name: str, count: int, rows: str, longest: int, context: int) -> str:
    return (
        f"The {name} dataset has {count:,} row{'s' * (count > 1)} ({rows}) beyond the model's context of {context:,} "
        f"tokens, with up to {longest:,}. Remove such rows, or set max_length to cut them, or to None to go beyond it."
    )


def check_ids(lists: pa.Array, column: str, numbers: np.ndarray, name: str, vocab_size: int | None) -> None:
    ids = pc.list_flatten(lists).cast(pa.int64()).to_numpy()
    outside = ids < 0 if vocab_size is None else (ids < 0) | (ids >= vocab_size)
    if outside.any():
        position = int(outside.argmax())
        row = np.searchsorted(np.cumsum(pc.list_value_length(lists).to_numpy()), position, side="right")
        size = "" if vocab_size is None else f" of {vocab_size} tokens"
        raise ValueError(
            f"The {name} dataset, row {numbers[row]}: {column} holds token id {ids[position]}, which is outside the "
            f"model's vocabulary{size}. Use the model's own tokenizer or, after adding tokens, call "
            "model.resize_token_embeddings(len(tokenizer))."
        )


def _equally_long(table: pa.Table, max_length: int | None) -> np.ndarray:
    """The pairs whose two sequences have one length after truncation; no others can be identical."""
    prompt, chosen, rejected = (
        pc.list_value_length(table[column]).to_numpy() for column in ("prompt_ids", "chosen_ids", "rejected_ids")
    )
    equal = chosen == rejected
    if max_length is not None:
        equal |= prompt + np.minimum(chosen, rejected) >= max_length
    return np.flatnonzero(equal)
