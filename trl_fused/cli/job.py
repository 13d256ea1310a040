"""From parsed flags to a trainer."""

from importlib import import_module
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoConfig

import trl_fused
from trl_fused.cli.flags import Job, say
from trl_fused.cli.source import FileArguments, load_source
from trl_fused.plan.plan import describe

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 500


def build_trainer(job: Job, stock: bool = False) -> Any:
    args, model = job.training, job.model
    _check_model(job)
    train_dataset, eval_dataset = _load_rows(job)
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    options = {"quantization_config": trl.get_quantization_config(model)}
    if job.method in ("cpo", "orpo"):
        # These take it with the loading options, and would spread the model over all GPUs.
        loading |= {name: value for name, value in options.items() if value is not None} | {"device_map": None}
        options = {}
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    home = (
        import_module("trl" if job.method in ("dpo", "kto") else f"trl.experimental.{job.method}")
        if stock
        else trl_fused
    )
    trainer = getattr(home, f"{job.method.upper()}Trainer")(
        model.model_name_or_path,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        peft_config=trl.get_peft_config(model),
        **options,
    )
    if job.script.ignore_bias_buffers:
        masks = [name for name, buffer in trainer.model.named_buffers() if buffer.dtype == torch.bool]
        trainer.model._ddp_params_and_buffers_to_ignore = masks
    return trainer


def _check_model(job: Job) -> None:
    name = job.model.model_name_or_path
    if name is None:
        raise ValueError("Name the model with --model_name_or_path.")
    try:
        AutoConfig.from_pretrained(
            name, revision=job.model.model_revision, trust_remote_code=job.training.trust_remote_code
        )
    except Exception as error:
        raise ValueError(f"The model {name} can't be loaded from a folder or from the hub. {describe(error)}") from None


def _load_rows(job: Job) -> tuple[Any, Any]:
    script, args = job.script, job.training
    train, test = script.dataset_train_split, script.dataset_test_split
    evaluates = args.eval_strategy != "no" or args.do_eval
    if job.mixture.datasets:
        if script.dataset_name or job.files != FileArguments():
            say(job, "Using the mixture under `datasets`; dataset_name and the column flags don't apply to it.")
        splits = trl.get_dataset(job.mixture)
    elif script.dataset_name is None:
        raise ValueError("Name the data with --dataset_name: a file, a folder or a data set on the hub.")
    else:
        wanted = [train, test] if evaluates else [train]
        streaming = script.dataset_streaming or job.mixture.streaming
        splits = load_source(
            script.dataset_name, job.files, config=script.dataset_config, streaming=streaming, splits=wanted
        )
    if train not in splits:
        raise ValueError(f"The data has no split {train!r}. Name its training split with --dataset_train_split.")
    if not evaluates or test in splits:
        return splits[train], splits[test] if evaluates else None
    return _hold_out(job, splits[train])


def _hold_out(job: Job, rows: Any) -> tuple[Any, Any]:
    notice = f"The data has no split {job.script.dataset_test_split!r}, so evaluation uses"
    if not isinstance(rows, Dataset):
        say(job, f"{notice} the stream's first {_MOST_HELD_OUT} rows, which are held out of training.")
        return rows.skip(_MOST_HELD_OUT), rows.take(_MOST_HELD_OUT)
    size = job.mixture.test_split_size or min(_MOST_HELD_OUT, max(2, round(_HELD_OUT_SHARE * len(rows))))
    if size >= len(rows):
        raise ValueError(f"The data has {len(rows)} rows, too few to hold {size} out for evaluation.")
    parts = rows.train_test_split(test_size=size if size < 1 else int(size), seed=job.training.seed)
    say(job, f"{notice} {len(parts['test'])} of its {len(rows)} rows, which are held out of training.")
    return parts["train"], parts["test"]
