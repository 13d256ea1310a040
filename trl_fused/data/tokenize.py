"""Tokenizes rows as TRL's DPO and KTO trainers do, a batch at a time."""

import json
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from trl_fused.data.errors import RowError


@dataclass(frozen=True)
class Tokens:
    """A row's sequences, uncut: the prompt with each answer. Tokens from `prompt_length` on are scored."""

    sequences: list[list[int]]
    prompt_length: int


def shared_length(*sequences: list[int]) -> int:
    return len(commonprefix(sequences))  # type: ignore[type-var]  # it compares any sequences, not only paths


def render(row: dict[str, Any], answers: tuple[str, ...], tokenizer: Any) -> list[str]:
    """The text of the prompt alone, then of the prompt with each answer."""
    prompt = row["prompt"]
    if isinstance(prompt, str):
        end = tokenizer.eos_token
        return [prompt, *(prompt + row[answer].removesuffix(end) + end for answer in answers)]
    settings = {"tools": json.loads(row.get("tools") or "null"), **row.get("chat_template_kwargs", {})}
    try:
        return [
            tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False, **settings),
            *(tokenizer.apply_chat_template(prompt + row[answer], tokenize=False, **settings) for answer in answers),
        ]
    except (TemplateError, TypeError) as error:
        raise RowError(
            f"the model's chat template refuses the row ({str(error)[:200]!r}). Correct or remove it."
        ) from None


def tokenize(texts: list[list[str]], tokenizer: Any, *, chat: bool) -> list[Tokens]:
    """Each row's tokens, from what `render` gave for it. A chat template has written the special tokens already."""
    flat = [text for row in texts for text in row]
    ids = iter(tokenizer(flat, add_special_tokens=not chat, return_attention_mask=False, verbose=False)["input_ids"])
    rows = [[next(ids) for _ in row] for row in texts]
    # A token may span the end of the prompt; it then belongs to the answers.
    return [Tokens(row[1:], shared_length(*row)) for row in rows]
