"""Reads from a trainer what the planner needs to know of the run."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers.trainer_utils import has_length

from trl_fused.batch import Examples
from trl_fused.batch.tree import common_prefix, tree_size
from trl_fused.compat.modules import has_gradient_hooks
from trl_fused.compat.transformers import may_recompute, recomputes_reentrantly
from trl_fused.model.weights import is_sharded
from trl_fused.plan.facts import SetUp, Workload
from trl_fused.trainers.batches import Reader

_SAMPLED_BATCHES, _SAMPLED_ROWS = 8, 64
_SAMPLED_WITH_IMAGES = 32  # rows. Their pixels take long to make, and stay in memory.
# Each of these gets the user's batches.
_SEE_BATCHES = """training_step prediction_step compute_loss _compute_loss get_batch_loss_metrics concatenated_forward
compute_ref_log_probs get_batch_samples _prepare_inputs""".split()
_LIBRARIES = ("trl_fused.", "trl.", "transformers.", "torch.", "contextlib")


def is_overridden(trainer: Any, name: str) -> bool:
    """By a subclass, or by an assignment to the trainer or to one of its classes."""
    found = [(owner, vars(owner)[name]) for owner in type(trainer).__mro__ if name in vars(owner)]
    homes = [home for owner, method in found for home in (owner.__module__, *_homes(method))]
    return name in vars(trainer) or not all(home.startswith(_LIBRARIES) for home in homes)


def _homes(function: Any) -> Iterator[str]:
    """Where it and all that it wraps were written. `functools.wraps` would copy a `__module__`."""
    while function is not None:
        yield getattr(function, "__globals__", {}).get("__name__", "")
        function = getattr(function, "__wrapped__", None)


def has_images(trainer: Any) -> bool:
    return getattr(trainer, "_is_vision_dataset", False)


def describe_set_up(
    trainer: Any, sample: list[Examples], max_length: int | None, batch_objective: str | None, models_router_loss: bool
) -> SetUp:
    """Raises ValueError for a kind of parallelism that the loss path doesn't support."""
    _refuse_split_batches(trainer)
    args, model = trainer.args, trainer.model
    multiple = getattr(args, "pad_to_multiple_of", None) or 1
    saving = getattr(args, "activation_checkpointing_kwargs", None) or args.gradient_checkpointing_kwargs or {}
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(model)
    # Sharding engines have hooks of their own, which expect several backward passes.
    hooked = not sharded and any(map(has_gradient_hooks, model.parameters()))
    return SetUp(
        args.device,
        sharded,
        max_width=max_length and math.ceil(max_length / multiple) * multiple,
        width_multiple=multiple,
        checkpointing=bool(args.gradient_checkpointing or getattr(args, "activation_checkpointing", False))
        or may_recompute(model),
        images=has_images(trainer),
        inseparable=next((", ".join(each.sequences.extras) for each in sample if not each.sequences.separable), None),
        neftune=args.neftune_noise_alpha is not None,
        fsdp_checkpointing=getattr(
            getattr(trainer.accelerator.state, "fsdp_plugin", None), "activation_checkpointing", False
        ),
        gradient_hooks=hooked or any(word in str(args.optim).lower() for word in ("lomo", "layerwise")),
        static_graph=bool(getattr(args, "ddp_static_graph", False)) and args.world_size > 1,
        debugging=bool(args.debug),
        offloading=bool(getattr(args, "activation_offloading", False) or saving.get("offload")),
        reentrant_routers=trainer.aux_loss_enabled
        and (bool(saving.get("use_reentrant")) or recomputes_reentrantly(model)),
        liger=args.use_liger_kernel,
        override=next((name for name in _SEE_BATCHES if is_overridden(trainer, name)), None),
        batch_objective=batch_objective,
        models_router_loss=models_router_loss,
        progress_bars=not args.disable_tqdm and args.local_process_index == 0,
    )


def describe_workload(trainer: Any, sample: list[Examples]) -> Workload:
    """The same on every process, all of which must call this."""
    args, sizes = trainer.args, Workload()
    if sample:
        tokens = [batch.sequences.keys() for batch in sample]
        batches = list(map(tree_size, tokens))
        examples = [
            [each[row] for row in batch.rows(index)]
            for batch, each in zip(sample, tokens, strict=True)
            for index in range(len(batch))
        ]
        # Among few rows, a common prefix may be one prompt with several answers.
        shared = min(common_prefix(examples[0][0], sequence) for each in tokens for sequence in each)
        step_tokens = sum(batches) // len(batches) * args.gradient_accumulation_steps
        sizes = Workload(
            _steps(trainer), step_tokens, max(map(tree_size, examples)), max(batches), shared * (len(examples) > 1)
        )
        for images in filter(None, (batch.sequences.images for batch in sample)):
            most = max(sizes.example_images, *(sum(image.tokens for image in row) for row in images.rows))
            sizes = replace(sizes, example_images=most, batch_images=max(sizes.batch_images, images.tokens))
    return Workload(*map(max, zip(*gather_object([astuple(sizes)]), strict=True)))


@contextmanager
def random_state_kept() -> Iterator[None]:
    """A collator or a data set may draw random numbers, and must draw the same ones with the flag on and off."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@random_state_kept()
def sample_batches(trainer: Any, read: Reader) -> list[Examples]:
    dataset, size = trainer.train_dataset, trainer.args.train_batch_size
    count = max(size, _SAMPLED_WITH_IMAGES) if has_images(trainer) else max(_SAMPLED_BATCHES * size, _SAMPLED_ROWS)
    if isinstance(dataset, Dataset):
        # The first rows of a sorted file are not typical.
        dataset = dataset.select(random.Random(0).sample(range(len(dataset)), min(len(dataset), count)))
    rows = list(islice(dataset or (), count))
    starts = range(0, max(1, len(rows) - size + 1), size) if rows else ()
    return [read(trainer.data_collator(rows[start : start + size])) for start in starts]


def _refuse_split_batches(trainer: Any) -> None:
    sizes = {"Tensor": trainer.get_tp_size(), "Context": trainer.get_cp_size(), "Sequence": trainer.get_sp_size()}
    sizes["Tensor"] = max(sizes["Tensor"], getattr(trainer.accelerator.parallelism_config, "tp_size", 1))
    for name, size in sizes.items():
        if size > 1:
            raise ValueError(f"{name} parallelism (size {size}) is not supported. Use DDP, FSDP2 or DeepSpeed ZeRO.")
    if trainer.args.n_gpu > 1 and not trainer.model.config.is_encoder_decoder:
        raise ValueError(
            f"nn.DataParallel is not supported, and it would run on the {trainer.args.n_gpu} visible GPUs. Launch with "
            "torchrun or accelerate launch, or name one GPU in CUDA_VISIBLE_DEVICES."
        )


def _steps(trainer: Any) -> int:
    args = trainer.args
    if args.max_steps > 0 or not has_length(trainer.train_dataset):
        return args.max_steps
    rows = args.train_batch_size * args.world_size * args.gradient_accumulation_steps
    return math.ceil(args.num_train_epochs * len(trainer.train_dataset) / rows)
