"""Rows as the token sequences that a trainer would score."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset

from trl_fused.batch import Examples
from trl_fused.batch.reading import Example
from trl_fused.data.checks.rows import check_rows, transformed_once
from trl_fused.data.token_rows import image_collator
from trl_fused.tokens.branches import Answer, branches_of, cut
from trl_fused.tokens.checks import ROW_NUMBER, check_tokens
from trl_fused.tokens.collators import ImageCollator, as_text
from trl_fused.tokens.images import as_pair, pair_collator, sound_rows, with_images_of_messages
from trl_fused.tokens.media import has_images
from trl_fused.tokens.prepare import Rules, check_context, lengths_of, token_table, usable, with_prompts
from trl_fused.tokens.rows import has_padded_calls, has_transform, rows_of
from trl_fused.tokens.supervised_collators import SupervisedImageCollator, turns_with_images
from trl_fused.tokens.tokenize import RowTokenizer
from trl_fused.trainers.labelled_batches import read_labelled
from trl_fused.trainers.reference import read_sequences


@dataclass(frozen=True)
class Tokenized:
    """The rows that leave room for an answer, not yet cut to length."""

    tokens: Dataset  # ROW_NUMBER with the token columns or, if there is a `collator`, with the rows' own
    answers: tuple[str, ...]
    rules: Rules
    collator: ImageCollator | SupervisedImageCollator | None = None

    def examples(self, size: int) -> Iterator[list[Example]]:
        """One for each answer, of its branches."""
        for batch in self.tokens.iter(size):
            yield [self._example(row, name) for row in rows_of(batch) for name in self.answers]

    def with_images(self) -> Iterator[Examples]:
        """One row at a time."""
        for batch in self._batches():
            yield read_labelled(batch) if self.rules.method == "sft" else Examples.of(read_sequences(batch), 2)

    def equals(self, other: "Tokenized") -> bool:
        """Whether both give a model the same tokens, for the same rows."""
        if self.tokens[ROW_NUMBER][:] != other.tokens[ROW_NUMBER][:]:
            return False
        return all(ours == theirs for ours, theirs in zip(self._ids(), other._ids(), strict=True))

    def _ids(self) -> Iterator[object]:
        if self.collator is None:
            yield from self.tokens.with_format("arrow").iter(1000)
        else:
            for batch in self._batches():
                yield [batch[name].tolist() for name in ("input_ids", "completion_mask", "labels") if name in batch]

    def _batches(self) -> Iterator[Any]:
        assert self.collator is not None
        return (self.collator([row if self.rules.method == "sft" else as_pair(row)]) for row in self.tokens)

    def _example(self, row: dict[str, Any], name: str) -> Example:
        branches = branches_of(row["prompt_ids"], Answer(row[f"{name}_ids"], row[f"{name}_turns"]))
        kept = cut(branches, self.rules.max_length, self.rules.truncation_mode)
        return [{"input_ids": np.array(ids), "loss_mask": np.array(scored)} for ids, scored in kept]


def checked_rows(rows: Dataset) -> Dataset:
    if not isinstance(rows, Dataset):
        raise TypeError(f"The rows are a {type(rows).__name__}. Pass a Dataset, as load_preferences returns it.")
    return check_rows(transformed_once(rows, "eval") if has_transform(rows) and len(rows) else rows, "eval")


def tokenize(rows: Dataset, processing_class: Any, vocab_size: int, rules: Rules, context: int | None) -> Tokenized:
    """Takes checked rows. Warns of those that are dropped or cut; without a max_length, none may exceed `context`."""
    rows = with_prompts(with_images_of_messages(rows, "eval"))
    tokenizer = RowTokenizer(processing_class, not isinstance(rows[0]["prompt"], str))
    return tokenize_with(rows, tokenizer, vocab_size, rules, context)


def tokenize_with(
    rows: Dataset, tokenizer: RowTokenizer, vocab_size: int, rules: Rules, context: int | None
) -> Tokenized:
    max_length, answers = rules.max_length, rules.format(rows.column_names).answers
    if max_length is not None and max_length < 2:
        raise ValueError(f"max_length is {max_length}, but a prompt and an answer take 2 tokens at the least.")
    if not has_images(rows.column_names):
        return Tokenized(_fitting_tokens(rows, tokenizer, vocab_size, rules, context), answers, rules)
    if max_length is not None and rules.truncation_mode != "keep_start":
        raise ValueError("Rows with images can't be cut at their start. Use truncation_mode='keep_start'.")
    make = image_collator if rules.method else pair_collator
    collator = make(tokenizer, max_length, has_padded_calls(rows.features.arrow_schema))
    numbered = rows.add_column(ROW_NUMBER, np.arange(len(rows)))
    sound = sound_rows(numbered, "eval", tokenizer, rules.skip_invalid, turns_with_images if rules.method else as_text)
    return Tokenized(sound, answers, rules, collator)


def _fitting_tokens(
    rows: Dataset, tokenizer: RowTokenizer, vocab_size: int, rules: Rules, context: int | None
) -> Dataset:
    max_length = rules.max_length
    tokens, before = usable(token_table(rows, "eval", tokenizer, rules), "eval", rules)
    check_tokens(
        tokens,
        "eval",
        rows_before=before,
        max_length=max_length,
        truncation_mode=rules.truncation_mode,
        vocab_size=vocab_size,
        why_dropped=rules.why_dropped,
    )
    check_context(tokens, "eval", context if max_length is None else None)
    lengths = lengths_of(tokens)
    if count := np.count_nonzero(lengths > (max_length or np.inf)):
        warnings.warn(
            f"{count} of {len(rows)} rows are longer than max_length={max_length}, and are scored as cut to it. "
            "Raise max_length to score them whole.",
            stacklevel=5,
        )
    return tokens
