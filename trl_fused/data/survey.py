"""Measures a data set for `trl-fused check`, in one pass that keeps a few numbers for each row."""

import hashlib
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trl_fused.data.errors import RowError, Tally
from trl_fused.data.load import PLACE, Loaded
from trl_fused.data.rows import IMAGE_COLUMNS, is_empty
from trl_fused.data.tokenize import Tokens, render, shared_length, tokenize

PACKING_BATCH = 8

_BATCH = 128
_BINS = 10
_PERCENTILES = (50, 90, 95, 99)


@dataclass(frozen=True)
class Model:
    """What the check knows of a model."""

    tokenizer: Any
    vocab_size: int | None
    max_length: int


@dataclass(frozen=True)
class Sequence:
    """One sequence of the example row, as text."""

    answer: str  # which one: chosen, rejected or completion
    unscored: str
    scored: str
    cut: str


@dataclass
class Survey:
    """Lengths are in tokens with a model and in characters without. Tallies hold lines of the file, or rows."""

    chat: bool
    answers: tuple[str, ...]
    desirable: int = 0  # among the rows that are trained on, like `undesirable`
    undesirable: int = 0
    identical: Tally = field(default_factory=Tally)
    identical_when_cut: Tally = field(default_factory=Tally)
    empty: Tally = field(default_factory=Tally)
    duplicate: Tally = field(default_factory=Tally)
    cut: Tally = field(default_factory=Tally)
    dropped: Tally = field(default_factory=Tally)
    outside_vocabulary: Tally = field(default_factory=Tally)
    lengths: dict[str, dict[str, int]] = field(default_factory=dict)
    histogram: list[dict[str, int]] = field(default_factory=list)
    padded_tokens: int = 0
    packed_tokens: int = 0
    example_place: int | None = None
    example: list[Sequence] = field(default_factory=list)


def survey(loaded: Loaded, model: Model | None) -> Survey:
    dataset = loaded.placed
    answers = ("chosen", "rejected") if "chosen" in dataset.column_names else ("completion",)
    result = Survey(chat=not isinstance(dataset.select_columns("prompt")[0]["prompt"], str), answers=answers)
    if model is not None:
        _require_usable(model.tokenizer, result.chat)
    lengths, shared, digests, places = array("i"), array("i"), bytearray(), array("q")

    for rows in _batches(loaded):
        for row, tokens in zip(rows, _tokens(rows, loaded, result, model), strict=True):
            place = row.pop(PLACE)
            places.append(place)
            digests += hashlib.blake2b(repr(row).encode(), digest_size=8).digest()
            if any(is_empty(row[answer]) for answer in answers):
                result.empty.add(place)
            identical = len(answers) == 2 and row["chosen"] == row["rejected"]
            if identical:
                result.identical.add(place)

            if model is None or tokens is None:
                kept = True
                lengths.extend(len(_text(row[column], roles=False)) for column in ("prompt", *answers))
            else:
                kept = tokens.prompt_length < model.max_length
                lengths.extend([tokens.prompt_length, *(len(s) - tokens.prompt_length for s in tokens.sequences)])
                shared.append(_count_tokens(result, tokens, model, place, identical) if kept else 0)
            if not kept:
                result.dropped.add(place)
                continue
            if "label" in row:
                result.desirable += row["label"]
                result.undesirable += not row["label"]
            if result.example_place is None:
                result.example_place, result.example = place, _example(row, answers, tokens, model)

    _, first = np.unique(np.frombuffer(digests, np.uint64), return_index=True)
    for index in np.setdiff1d(np.arange(len(places)), first, assume_unique=True):
        result.duplicate.add(places[index])
    table = np.asarray(lengths).reshape(len(places), -1)  # [rows, prompt and answers]
    longest = table[:, 0] + table[:, 1:].max(axis=1)
    named = zip(("prompt", *answers, "sequence"), (*table.T, longest), strict=True)
    result.lengths = {name: _percentiles(values) for name, values in named}
    result.histogram = _histogram(longest)
    if model is not None:
        trained = table[:, 0] < model.max_length
        result.padded_tokens, result.packed_tokens = _packing(
            table[trained], np.asarray(shared)[trained], model.max_length
        )
    return result


def _require_usable(tokenizer: Any, chat: bool) -> None:
    if chat and not tokenizer.chat_template:
        raise ValueError(
            f"The rows are conversations, and {tokenizer.name_or_path} has no chat template. Use a chat model, or "
            "rows of plain text."
        )
    if not chat and tokenizer.eos_token is None:
        raise ValueError(f"The tokenizer of {tokenizer.name_or_path} has no eos_token to end an answer with. Set one.")


def _batches(loaded: Loaded) -> Iterator[list[dict[str, Any]]]:
    images = [column for column in IMAGE_COLUMNS if column in loaded.placed.column_names]
    stored = loaded.placed.select_columns(images).with_format("arrow")
    for number, batch in enumerate(loaded.placed.remove_columns(images).iter(_BATCH)):
        if images:  # as stored, which is enough to tell rows apart
            batch |= stored[number * _BATCH : (number + 1) * _BATCH].to_pydict()
        yield [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def _tokens(rows: list[dict[str, Any]], loaded: Loaded, result: Survey, model: Model | None) -> list[Any]:
    if model is None:
        return [None] * len(rows)
    texts = []
    for row in rows:
        try:
            texts.append(render(row, result.answers, model.tokenizer))
        except RowError as error:
            raise loaded.records.error(row[PLACE], error) from None
    return tokenize(texts, model.tokenizer, chat=result.chat)


def _count_tokens(result: Survey, tokens: Tokens, model: Model, place: int, identical: bool) -> int:
    """Tallies a row that is trained on. Returns the length of the prefix that its sequences share."""
    kept = [sequence[: model.max_length] for sequence in tokens.sequences]
    if kept != tokens.sequences:
        result.cut.add(place)
    if len(kept) == 2 and kept[0] == kept[1] and not identical:
        result.identical_when_cut.add(place)
    if model.vocab_size is not None and any(max(s, default=0) >= model.vocab_size for s in tokens.sequences):
        result.outside_vocabulary.add(place)
    return shared_length(*kept) if len(kept) == 2 else tokens.prompt_length


def _text(value: str | list[dict[str, Any]], *, roles: bool) -> str:
    if isinstance(value, str):
        return value
    parts = []
    for message in value:
        content = message["content"]
        text = content if isinstance(content, str) else "".join(str(p.get("text", f"<{p['type']}>")) for p in content)
        if message.get("tool_calls"):
            text += json.dumps(message["tool_calls"], ensure_ascii=False)
        parts.append(f"{message['role']}: {text}" if roles else text)
    return ("\n" if roles else "").join(parts)


def _example(
    row: dict[str, Any], answers: tuple[str, ...], tokens: Tokens | None, model: Model | None
) -> list[Sequence]:
    if model is None or tokens is None:
        return [Sequence(a, _text(row["prompt"], roles=True), _text(row[a], roles=True), "") for a in answers]
    spans = slice(tokens.prompt_length), slice(tokens.prompt_length, model.max_length), slice(model.max_length, None)
    return [
        Sequence(answer, *(model.tokenizer.decode(sequence[span]) for span in spans))
        for answer, sequence in zip(answers, tokens.sequences, strict=True)
    ]


def _percentiles(values: np.ndarray) -> dict[str, int]:
    found = np.percentile(values, _PERCENTILES, method="inverted_cdf")
    percentiles = {f"p{p}": int(value) for p, value in zip(_PERCENTILES, found, strict=True)}
    return {"min": int(values.min()), **percentiles, "max": int(values.max())}


def _histogram(values: np.ndarray) -> list[dict[str, int]]:
    """Bins of one width up to the 99th percentile, and one for the rest, so that an outlier flattens nothing."""
    low, high = int(values.min()), int(np.percentile(values, 99, method="inverted_cdf"))
    edges = list(range(low, high + 1, (high - low) // _BINS + 1)) + [high + 1]
    if values.max() > high:
        edges.append(int(values.max()) + 1)
    counts, _ = np.histogram(values, edges)
    return [{"from": a, "to": b - 1, "rows": int(n)} for a, b, n in zip(edges, edges[1:], counts, strict=False)]


def _packing(lengths: np.ndarray, shared: np.ndarray, max_length: int) -> tuple[int, int]:
    """The tokens of one shuffled epoch, padded and packed. `lengths` is [rows, prompt and answers]."""
    order = np.random.default_rng(0).permutation(len(lengths))
    padded = packed = 0
    for start in range(0, len(order), PACKING_BATCH):
        rows = order[start : start + PACKING_BATCH]
        prompts, answers = lengths[rows, :1], lengths[rows, 1:]
        paired = answers.shape[1] == 2
        if not paired:  # KTO also runs each prompt with another row's completion, as a batch of its own
            answers = np.hstack([answers, np.roll(answers, 1, axis=0)])
        sequences = (prompts + answers).clip(max=max_length)  # [batch, 2]
        padded += len(rows) * int(2 * sequences.max() if paired else sequences.max(axis=0).sum())
        packed += int(sequences.sum() - shared[rows].sum())
    return padded, packed
