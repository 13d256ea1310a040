"""Which rows answer the same prompt."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Dataset
from trl import extract_prompt


def prompt_key(row: Mapping[str, Any]) -> bytes:
    """The same words about another image are another prompt."""
    has_prompt = "prompt" in row or not (row.get("chosen") and row.get("rejected"))
    prompt = row.get("prompt") if has_prompt else extract_prompt(row)["prompt"]
    # A stream's images come decoded, and the text of such an object is its address.
    images = [each.tobytes() if hasattr(each, "tobytes") else each for each in row.get("images") or [row.get("image")]]
    return hashlib.sha256(repr([prompt, images]).encode()).digest()


def prompt_numbers(rows: Dataset) -> np.ndarray:
    """[N], counting the distinct prompts in the order in which they first appear."""
    seen: dict[bytes, int] = {}
    batches = (table.to_pylist() for table in rows.with_format("arrow").iter(1000))
    return np.array([seen.setdefault(prompt_key(row), len(seen)) for batch in batches for row in batch])
