"""Runs the row checks around TRL's tokenizing."""

from collections.abc import Callable
from typing import Any

import numpy as np
from datasets import Dataset

from trl_fused.data import ROW_NUMBER, check_rows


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
