"""Adds a reference model's log-probs to a data set as columns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, tqdm
from datasets import Dataset, is_caching_enabled
from torch import Tensor
from torch.utils.data import DataLoader

from trl_fused.trainers.batches import BatchCollator
from trl_fused.trainers.logps_cache import cache_path, read_cache, write_cache


def with_reference_logps(
    trainer: Any,
    dataset: Dataset,
    name: str,
    batch_size: int,
    collator: BatchCollator,
    score: Callable[[Mapping[str, Any]], dict[str, Tensor]],
    settings: object,
) -> Dataset:
    """`settings` is all that the log-probs depend on, other than the tokens. Only the main process uses the disk."""
    accelerator, args = trainer.accelerator, trainer.args
    path = (
        cache_path(dataset, settings, args.output_dir) if accelerator.is_main_process and is_caching_enabled() else None
    )
    columns = broadcast_object_list([path and read_cache(path)])[0]
    if columns is None:
        loader = accelerator.prepare(
            DataLoader(dataset, batch_size, collate_fn=collator, num_workers=args.dataloader_num_workers)
        )
        batches = tqdm(loader, desc=f"Reference log-probs of the {name} dataset", disable=args.disable_tqdm)
        parts = [accelerator.gather_for_metrics(score(batch)) for batch in batches]
        columns = {column: torch.cat([part[column] for part in parts]).cpu() for column in parts[0]}
        if path is not None:
            write_cache(path, columns)
    dataset = dataset.remove_columns([column for column in columns if column in dataset.column_names])
    for column, values in columns.items():
        dataset = dataset.add_column(column, values.numpy())
    return dataset
