"""TRL's own ways to load a model and to tokenize rows, for use without a trainer."""

from types import SimpleNamespace
from typing import Any

import trl
from datasets import Dataset
from trl.trainer.utils import create_model_from_path

__all__ = ["create_model_from_path", "tokenize_as_trainer"]


def tokenize_as_trainer(rows: Dataset, processing_class: Any) -> Dataset:
    """Adds `prompt_ids` and each answer's ids, as the DPO or the KTO trainer does, and neither cuts nor drops a row."""
    trainer_class = trl.DPOTrainer if "chosen" in rows.column_names else trl.KTOTrainer
    trainer = SimpleNamespace(_tokenizer=getattr(processing_class, "tokenizer", processing_class), calculate_KL=False)
    args = SimpleNamespace(dataset_num_proc=None, max_length=None)
    return trainer_class._prepare_dataset(trainer, rows, processing_class, args, "eval")
