"""The `tokenize_row` method of CPO and ORPO, apart from a trainer."""

import sys
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

TokenizeRow = Callable[[dict[str, Any]], dict[str, Any]]


def detached_tokenize_row(trainer_class: type, attributes: Mapping[str, Any]) -> TokenizeRow:
    """The method of a trainer that has only these attributes. `Dataset.map` pickles it, and must not meet a model."""
    trainer: Any = object.__new__(trainer_class)
    vars(trainer).update(attributes)
    return trainer.tokenize_row


def uncut_tokenize_row(method: str, tokenizer: Any) -> TokenizeRow:
    """That of TRL's "cpo" or "orpo" trainer for a decoder-only model, with no limit on the length."""
    with warnings.catch_warnings(action="ignore"):  # that the module is experimental
        trainer_class = getattr(import_module(f"trl.experimental.{method}"), f"{method.upper()}Trainer")
    attributes = {"processing_class": tokenizer, "is_encoder_decoder": False, "max_length": sys.maxsize}
    return detached_tokenize_row(trainer_class, attributes)
