"""Runs the row checks around TRL's tokenizing."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from datasets import Dataset
from transformers import Trainer

from trl_fused.batch.sequences import IGNORE_INDEX
from trl_fused.data import ROW_NUMBER, check_rows, check_tokens
from trl_fused.model.anatomy import Anatomy

_SIDES = ("chosen", "rejected")


def for_each(datasets: Any, name: str, change: Callable[[Any, str], Any]) -> Any:
    """Applies `change` to a data set, or to each in a dict of them."""
    if isinstance(datasets, dict):
        return {key: change(dataset, key) for key, dataset in datasets.items()}
    return None if datasets is None else change(datasets, name)


def checked(dataset: Any, name: str, paired: bool) -> Any:
    dataset = check_rows(dataset, name)
    if paired and "chosen" not in (dataset.column_names or next(iter(dataset))):
        raise ValueError(f"The {name} dataset has labelled rows, not chosen and rejected pairs. Only KTO takes those.")
    return dataset


def checked_and_numbered(dataset: Any, name: str, paired: bool) -> Any:
    """The numbers let later checks name the user's rows after TRL has dropped and shuffled some."""
    dataset = checked(dataset, name, paired)
    if isinstance(dataset, Dataset) and ROW_NUMBER not in dataset.column_names:
        return dataset.add_column(ROW_NUMBER, np.arange(len(dataset)))
    return dataset


def unnumbered(dataset: Any) -> Any:
    return dataset.remove_columns(ROW_NUMBER) if ROW_NUMBER in (dataset.column_names or ()) else dataset


class CheckedTokens(Trainer):
    """The row checks of DPO and KTO."""

    _sides: ClassVar[int]
    _knows_model = False

    def __init__(
        self,
        model: Any,
        ref_model: Any,
        args: Any,
        data_collator: Any,
        train_dataset: Any,
        eval_dataset: Any,
        *more: Any,
        **options: Any,
    ) -> None:
        # TRL leaves rows with images to the collator, so they never reach _prepare_dataset.
        if train_dataset is not None and {"image", "images"} & set(next(iter(train_dataset), ())):
            check = partial(checked, paired=self._sides == 2)
            train_dataset, eval_dataset = check(train_dataset, "train"), for_each(eval_dataset, "eval", check)
        self._token_checks: list[Callable[..., None]] = []
        super().__init__(model, ref_model, args, data_collator, train_dataset, eval_dataset, *more, **options)

    def _check_against_model(self) -> None:
        """Call once `self.model` is set, before any row reaches it."""
        self._knows_model = True
        self._run_token_checks()

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        rows = checked_and_numbered(dataset, dataset_name, paired=self._sides == 2)
        tokenized = super()._prepare_dataset(rows, processing_class, args, dataset_name)
        if isinstance(tokenized, Dataset):
            unpaired = self._sides == 1 and "chosen" in rows.column_names
            check = partial(
                check_tokens,
                tokenized,
                dataset_name,
                rows_before=len(rows) * (2 if unpaired else 1),
                max_length=args.max_length,
                truncation_mode=getattr(args, "truncation_mode", "keep_start"),
            )
            self._token_checks.append(check)
            # During __init__ the model's vocabulary is known only later.
            if len(tokenized) == 0 or self._knows_model:
                self._run_token_checks()
        return unnumbered(tokenized)

    def _run_token_checks(self) -> None:
        checks, self._token_checks = self._token_checks, []
        for check in checks:
            check(vocab_size=Anatomy(self.model).input_size if self._knows_model else None)


def _both_answered(chosen_labels: list[int], rejected_labels: list[int]) -> bool:
    return all(max(labels, default=IGNORE_INDEX) != IGNORE_INDEX for labels in (chosen_labels, rejected_labels))


class CheckedLabels(Trainer):
    """The row checks of CPO and ORPO."""

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        given = {"train": train_dataset, "eval": eval_dataset}
        for name, dataset in given.items():
            if dataset is not None and not isinstance(dataset, Dataset):
                raise ValueError(f"The {name} dataset is a {type(dataset).__name__}; {self._name} needs a Dataset.")
        rows = {
            name: checked_and_numbered(dataset, name, True) for name, dataset in given.items() if dataset is not None
        }
        super().__init__(model, args, data_collator, rows.get("train"), rows.get("eval"), *more, **options)
        for name, dataset in rows.items():
            # Older releases of TRL keep rows whose prompt leaves no room for an answer.
            labels = [f"{side}_labels" for side in _SIDES]
            tokenized = getattr(self, f"{name}_dataset")
            tokenized = tokenized.filter(_both_answered, input_columns=labels) if len(tokenized) else tokenized
            self._check_tokens(tokenized, name, len(dataset))
            setattr(self, f"{name}_dataset", unnumbered(tokenized))

    def _check_tokens(self, dataset: Dataset, name: str, rows_before: int) -> None:
        if len(dataset):
            # These are whole sequences, cut to length. A prompt put before both changes nothing that is checked.
            suffix = "labels" if self.is_encoder_decoder else "input_ids"
            columns = {"prompt_input_ids": "prompt_ids", **{f"{side}_{suffix}": f"{side}_ids" for side in _SIDES}}
            dataset = dataset.select_columns([*columns, ROW_NUMBER]).rename_columns(columns)
        vocab_size = Anatomy(self.model).input_size
        settings = {"max_length": self.max_length, "truncation_mode": "keep_end", "vocab_size": vocab_size}
        check_tokens(dataset, name, rows_before=rows_before, **settings)
