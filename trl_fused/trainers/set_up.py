"""Reads from a trainer what the planner needs to know of the run."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers.trainer_utils import has_length

from trl_fused.model.weights import is_sharded
from trl_fused.plan.planner import Request, Run
from trl_fused.trainers.batches import Reader

_SAMPLED_BATCHES = 8


def describe_run(trainer: Any, request: Request, read: Reader, max_length: int | None) -> Run:
    """Raises ValueError for a kind of parallelism that the loss path doesn't support."""
    _refuse_split_sequences(trainer)
    args, obstacles = trainer.args, _obstacles(trainer)
    multiple = getattr(args, "pad_to_multiple_of", None) or 1
    may_pack = request.fused and not {"fused_head", "packing"} & set(obstacles)
    return Run(
        args.device,
        sharded=trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(trainer.model),
        max_width=max_length and math.ceil(max_length / multiple) * multiple,
        micro_steps=_micro_steps(trainer),
        batch_tokens=gather_object(_sample_batch_tokens(trainer, read)) if may_pack else [],
        obstacles=obstacles,
    )


def first_objection(objection: str | None) -> str | None:
    """Of all processes."""
    return next(filter(None, gather_object([objection])), None)


def _refuse_split_sequences(trainer: Any) -> None:
    sizes = {"Tensor": trainer.get_tp_size(), "Context": trainer.get_cp_size(), "Sequence": trainer.get_sp_size()}
    sizes["Tensor"] = max(sizes["Tensor"], getattr(trainer.accelerator.parallelism_config, "tp_size", 1))
    for name, size in sizes.items():
        if size > 1:
            raise ValueError(f"{name} parallelism (size {size}) is not supported. Use DDP, FSDP2 or DeepSpeed ZeRO.")


def _obstacles(trainer: Any) -> dict[str, str]:
    args, fsdp = trainer.args, getattr(trainer.accelerator.state, "fsdp_plugin", None)
    saving = getattr(args, "activation_checkpointing_kwargs", None) or args.gradient_checkpointing_kwargs or {}
    offloads = getattr(args, "activation_offloading", False) or saving.get("offload")
    hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in trainer.model.parameters())
    in_backward = hooked or any(word in str(args.optim).lower() for word in ("lomo", "layerwise"))
    rules = [
        ("fused_head", trainer.model.config.is_encoder_decoder, "an encoder-decoder model trains as it does in TRL"),
        ("packing", getattr(trainer, "_is_vision_dataset", False), "the batches hold images"),
        ("packing", args.neftune_noise_alpha is not None, "NEFTune scales its noise by the padded length"),
        ("packing", getattr(fsdp, "activation_checkpointing", False), "FSDP's own activation checkpointing is on"),
        ("cuda_graphs", args.world_size > 1, "DDP reduces gradients from hooks, which a graph doesn't run"),
        ("cuda_graphs", in_backward or args.debug, "hooks act during the passes, and a graph doesn't run them"),
        ("cuda_graphs", offloads, "activations are offloaded"),
        ("compile", args.use_liger_kernel, "use_liger_kernel already replaces the layers' kernels"),
    ]
    return {feature: reason for feature, holds, reason in rules if holds}


def _micro_steps(trainer: Any) -> int:
    args = trainer.args
    if args.max_steps > 0 or not has_length(trainer.train_dataset):
        return args.max_steps * args.gradient_accumulation_steps
    return math.ceil(args.num_train_epochs * len(trainer.train_dataset) / (args.train_batch_size * args.world_size))


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A collator or a data set may draw random numbers, and must draw the same ones with the flag on and off."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@_random_state_kept()
def _sample_batch_tokens(trainer: Any, read: Reader) -> list[int]:
    dataset, size = trainer.train_dataset, trainer.args.train_batch_size
    if isinstance(dataset, Dataset):
        # The first rows of a sorted file are not typical.
        dataset = dataset.select(
            random.Random(0).sample(range(len(dataset)), min(len(dataset), _SAMPLED_BATCHES * size))
        )
    rows = list(islice(dataset, _SAMPLED_BATCHES * size))
    batches = (rows[start : start + size] for start in range(0, max(1, len(rows) - size + 1), size))
    layouts = (read(trainer.data_collator(batch)).packed().layout for batch in batches)
    return [layout.row.input_ids.shape[1] for layout in layouts if layout is not None]
