"""Adds their tokens to a data set's rows, and refuses or leaves out those that can't be trained on."""

import gc
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, concatenate_datasets
from datasets.utils import tqdm
from trl import extract_prompt

from trl_fused.compat.datasets import narrow_columns
from trl_fused.compat.patching import no_garbage_collection
from trl_fused.tokens.cache import by_content, cached_table
from trl_fused.tokens.checks import ROW_NUMBER, too_long
from trl_fused.tokens.columns import FAULT, LONGEST, START, Format, text_columns
from trl_fused.tokens.errors import Tally
from trl_fused.tokens.faults import UNWANTED, describe
from trl_fused.tokens.rows import (
    SIDES,
    Row,
    exact_rows,
    exact_table,
    has_padded_calls,
    has_transform,
    rows_of,
    unweighted,
)
from trl_fused.tokens.tokenize import RowTokenizer

BATCH = 1000  # rows. TRL unpairs so many at a time, which decides KTO's order.
_FAULTS_NAMED = 4


@dataclass(frozen=True)
class Rules:
    """What a run does with its rows."""

    max_length: int | None = None
    truncation_mode: str = "keep_start"
    skip_invalid: bool = False
    labelled: bool = False  # CPO's and ORPO's columns
    unpairs: bool = False  # a pair becomes a desirable and an undesirable row
    method: str = ""  # "sft" or "reward"
    splits: bool = False  # packing will cut the rows into pieces

    @property
    def why_dropped(self) -> str:
        cause = "an answer with its prompt exceeds" if self.method == "reward" else "the prompt alone fills"
        return f"{cause} max_length={self.max_length}"

    def format(self, columns: Iterable[str]) -> Format:
        if self.method == "sft":
            return Format(("completion",), False, self.max_length, self.method, self.truncation_mode)
        answers = SIDES if self.method == "reward" or "chosen" in columns and not self.unpairs else ("completion",)
        return Format(answers, self.labelled, self.max_length if self.labelled else None, self.method)

    def keeps(self, start: Any) -> Any:
        """Whether a row whose scored tokens start there has any left after the cut."""
        return start < (np.inf if self.max_length is None or self.truncation_mode == "keep_end" else self.max_length)


def split_pair(row: Mapping[str, Any]) -> Row:
    """Two whole texts or conversations, cut where they part. The prompt has the weights of the chosen one."""
    cut = len(extract_prompt({side: unweighted(row[side]) for side in SIDES})["prompt"])
    return {"prompt": row["chosen"][:cut], **{side: row[side][cut:] for side in SIDES}}


def with_prompts(dataset: Any) -> Any:
    """Pairs of whole texts or conversations are cut where they part."""
    if "prompt" in next(iter(dataset)):
        return dataset
    if not isinstance(dataset, Dataset):
        return dataset.map(_split_batch, batched=True)
    if has_transform(dataset):
        form = dataset.format
        return dataset.with_transform(partial(_split_after, form["format_kwargs"]["transform"]), form["columns"])
    if "json" not in str(dataset.features.arrow_schema.field("chosen").type):
        return by_content(dataset).map(_split_batch, batched=True)
    # datasets would round the numbers in JSON as it reads and writes them.
    return by_content(dataset).with_format("arrow").map(_split_exactly, batched=True).with_format(None)


def _split_batch(batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    return _split_rows(rows_of(batch))


def _split_rows(rows: Iterable[Row]) -> dict[str, list[Any]]:
    parts = list(map(split_pair, rows))
    return {name: [row[name] for row in parts] for name in ("prompt", *SIDES)}


def _split_after(transform: Callable[[Any], Any], batch: Any) -> dict[str, list[Any]]:
    made = dict(transform(batch))
    return made | _split_batch(made) if made.keys() >= set(SIDES) else made


def _split_exactly(table: pa.Table) -> pa.Table:
    parts, table = exact_table(_split_rows(exact_rows(table.select(SIDES)))), table.drop_columns(list(SIDES))
    return pa.table([*table.columns, *parts.columns], [*table.column_names, *parts.column_names])


def token_table(rows: Dataset, name: str, tokenizer: RowTokenizer, rules: Rules) -> Dataset:
    """The token columns of every row, with `ROW_NUMBER`, `FAULT`, `START` and `LONGEST`."""
    columns = rows.column_names
    read = rows.select_columns([name for name in columns if name in tokenizer.columns]).with_format("arrow")
    form, unpairs = rules.format(columns), rules.unpairs and "chosen" in columns
    padded = has_padded_calls(rows.features.arrow_schema)

    def finish(rendered: list[Any], numbers: np.ndarray, labels: list[bool]) -> pa.Table:
        texts = text_columns(rendered) if form.labelled and tokenizer.chat else {}
        table = form.table(form.columns(tokenizer.encode(rendered)) | texts).append_column(ROW_NUMBER, [numbers])
        return table.append_column("label", [labels]) if unpairs else table

    def make() -> Iterator[pa.Table]:
        bar = tqdm(total=len(rows), desc=f"Tokenizing the {name} dataset", unit=" rows")
        # The tokenizer lets go of the interpreter, so the next batch is rendered meanwhile.
        with bar, no_garbage_collection(), ThreadPoolExecutor(1) as thread:
            waiting = None
            for number, batch in enumerate(map(exact_rows, read.iter(BATCH))):
                numbers = np.arange(len(batch)) + number * BATCH
                rendered = tokenizer.render(batch, SIDES if unpairs else form.answers, padded)
                if unpairs:
                    rendered, numbers = unpaired_texts(rendered, batch, tokenizer, padded), np.tile(numbers, 2)
                started = thread.submit(finish, rendered, numbers, [True] * len(batch) + [False] * len(batch))
                yield from () if waiting is None else [waiting.result()]
                waiting = started
                bar.update(len(batch))
                gc.collect(0)
            yield from () if waiting is None else [waiting.result()]

    return cached_table([read], (tokenizer.digest, form, unpairs), make, tokenizer.is_known)


def unpaired_texts(rendered: list[Any], rows: list[Any], tokenizer: RowTokenizer, padded: bool) -> list[Any]:
    """All chosen answers and then all rejected ones. One answer's fault doesn't refuse the other."""
    return [
        [texts[side]] if isinstance(texts, list) else tokenizer.render([row], [name], padded)[0]
        for side, name in enumerate(SIDES)
        for texts, row in zip(rendered, rows, strict=True)
    ]


def usable(tokens: Dataset, name: str, rules: Rules) -> tuple[Dataset, int]:
    """Those of a `token_table` that are trained on, and their number before any was dropped for its length."""
    facts = narrow_columns(tokens, [FAULT, START, ROW_NUMBER])
    sound, faulty = facts[FAULT].is_null().to_numpy(), facts.filter(facts[FAULT].is_valid())
    found = zip(faulty[ROW_NUMBER].to_pylist(), faulty[FAULT].to_pylist(), strict=True)
    report_faults(found, f"the {name} dataset's rows", rules.skip_invalid and bool(sound.any()))
    if len(sound) and not sound.any():
        raise ValueError(f"The {name} dataset has no desirable row to train on. Check its labels.")
    kept = sound & rules.keeps(facts[START].to_numpy())
    return (tokens if kept.all() else tokens.select(np.flatnonzero(kept))), int(sound.sum())


def report_faults(found: Iterable[tuple[int, str]], among: str, skips: bool) -> None:
    """`found` has the number and the fault of each refused row."""
    tallies: dict[str, Tally] = defaultdict(Tally)
    for number, fault in sorted({each for each in found if each[1] != UNWANTED}):
        tallies[fault].add(number)
    messages = [describe(fault, f"in {each.count:,} of {among} ({each.named()})") for fault, each in tallies.items()]
    if messages and not skips:
        raise ValueError(" ".join([*messages[:_FAULTS_NAMED], "A command's --skip_invalid leaves such rows out."]))
    if messages:
        count = sum(each.count for each in tallies.values())
        warnings.warn(" ".join([f"Left out {count:,} of {among}.", *messages[:_FAULTS_NAMED]]), stacklevel=2)


def longest(tokens: Dataset, of_any_two: bool = False) -> int:
    """Of the sequences. KTO's KL term puts any two rows' prompt and completion together."""
    facts = narrow_columns(tokens, [START, LONGEST])
    starts, lengths = facts[START].to_numpy(), facts[LONGEST].to_numpy()
    return int(starts.max(initial=0) + (lengths - starts).max(initial=0) if of_any_two else lengths.max(initial=0))


def check_context(tokens: Dataset, name: str, context: int | None) -> None:
    if context is not None and (most := longest(tokens)) > context:
        tally = Tally()
        for number in np.unique(row_numbers(tokens)[lengths_of(tokens) > context]).tolist():
            tally.add(number)
        raise ValueError(too_long(name, tally.count, tally.named(), most, context))


def has_entries(tokens: Dataset, columns: list[str]) -> bool:
    return any(len(pc.list_flatten(tokens.data.column(name))) for name in columns)


def without_bookkeeping(tokens: Dataset, rules: Rules) -> Dataset:
    """Rows of one turn keep exactly TRL's columns."""
    unwanted = {FAULT, START, LONGEST}
    parts = ("prompt", "completion", *SIDES) if rules.labelled or rules.method == "sft" else ()
    unwanted |= {f"{name}_{kind}" for name in parts for kind in ("ids", "turns")}
    unwanted |= {"prompt_ids"} if rules.method == "reward" else set()
    own = [name for name in tokens.column_names if name.endswith(("_turns", "forks")) and name not in unwanted]
    if not has_entries(tokens, own):
        unwanted |= set(own)
    return tokens.remove_columns([name for name in tokens.column_names if name in unwanted])


def beside(rows: Dataset, tokens: Dataset, all_tokens: Dataset) -> Dataset:
    """The rows that `tokens` are of, with those columns in place of any of their own. Copies neither."""
    stale = [name for name in rows.column_names if name in all_tokens.column_names]
    joined = concatenate_datasets([rows.with_format(None).remove_columns(stale), all_tokens], axis=1)
    joined = joined.remove_columns([name for name in all_tokens.column_names if name not in tokens.column_names])
    return joined if len(tokens) == len(joined) else joined.select(row_numbers(tokens))


def lengths_of(tokens: Dataset) -> np.ndarray:
    """Of each row's longest sequence."""
    return narrow_columns(tokens, [LONGEST])[LONGEST].to_numpy()


def row_numbers(tokens: Dataset) -> np.ndarray:
    return narrow_columns(tokens, [ROW_NUMBER])[ROW_NUMBER].to_numpy()
