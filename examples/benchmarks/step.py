"""Whole optimizer steps through `trainer.train()`: batch 8, TRL's defaults, the same settings for every contestant.

python examples/benchmarks/step.py dpo:qwen2-0.5b:lengths.csv kto:qwen2-0.5b:rows.jsonl --tokenizer NAME

A workload is METHOD:MODEL:FILE, with a data file or a CSV file of lengths. Each contestant starts a run of --max_steps
and goes over the same batches several times; the last pass is timed, and then the run is stopped. Start-up is all the
time before that pass, from the trainer's constructor on, less what those steps take at the steady rate.
"""

import argparse
import time
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
import transformers
import workloads

import trl_fused

# The settings, and the passes needed to reach a steady state: CUDA graphs are captured at a bucket's second use.
CONTESTANTS: dict[str, tuple[dict[str, Any], int]] = {
    "stock": ({}, 2),
    "stock-liger": ({"use_liger_kernel": True}, 2),
    "stock-compiled": ({}, 2),
    "unfused": ({}, 2),
    "fused-uncompiled": ({"use_fused_loss": True, "fused_compile": False}, 4),
    "fused": ({"use_fused_loss": True}, 4),
}
GIB = 2**30


@dataclass(eq=False)
class Clock(transformers.TrainerCallback):
    batches: int
    passes: int
    marks: list[float] = field(default_factory=lambda: [time.perf_counter()])
    reserved: list[float] = field(default_factory=list)
    tokens: int = 0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available() and state.global_step % 50 == 0:
            self.reserved.append(round(torch.cuda.memory_reserved() / GIB, 2))
        if state.global_step % self.batches == 0:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())
            control.should_training_stop = len(self.marks) > self.passes

    def count(self, module: torch.nn.Module, inputs: Any) -> None:
        self.tokens += inputs[0].numel() * torch.is_grad_enabled()


def load_rows(method: str, path: str, options: argparse.Namespace) -> dict[str, Any]:
    # KTO makes two rows of a pair.
    count = options.batches * workloads.BATCH // (2 if method == "kto" else 1)
    if options.tokenizer is None:
        rows = workloads.rows_of_lengths(path, count, options.max_length, options.scale)
        return {"train_dataset": rows, "processing_class": workloads.word_tokenizer()}
    rows = trl_fused.load_preferences(path)
    rows = rows.select(range(count if "chosen" in rows.column_names else options.batches * workloads.BATCH))
    return {"train_dataset": rows, "processing_class": transformers.AutoTokenizer.from_pretrained(options.tokenizer)}


def race(name: str, method: str, model: str, data: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    gpu = torch.cuda.is_available()
    settings, passes = CONTESTANTS[name]
    models = workloads.build_models(method, model, torch.bfloat16 if gpu else torch.float32)
    if name == "stock-compiled":
        torch._dynamo.config.recompile_limit = 128
        for layer in (layer for key in {"model", "ref_model"} & set(models) for layer in models[key].model.layers):
            layer.forward = torch.compile(layer.forward, dynamic=True)
    if gpu:
        torch.cuda.synchronize()
    clock = Clock(options.batches, options.passes or passes)
    settings = {"max_steps": options.max_steps, "max_length": options.max_length, "bf16": gpu, **settings}
    trainer = workloads.build_trainer(
        method, name.startswith("stock"), {**models, **data, "callbacks": [clock]}, **settings
    )
    if not gpu:
        trainer.model.get_input_embeddings().register_forward_pre_hook(clock.count)
    trainer.train()
    steps, last_pass = trainer.state.global_step, clock.marks[-1] - clock.marks[-2]
    return {
        "ms": 1e3 * last_pass / options.batches,
        "start-up": clock.marks[-1] - clock.marks[0] - last_pass * (len(clock.marks) - 1),
        "allocated": torch.cuda.max_memory_allocated() / GIB if gpu else float("nan"),
        "reserved": torch.cuda.max_memory_reserved() / GIB if gpu else float("nan"),
        "notes": [
            f"{clock.marks[-1] - clock.marks[0]:.1f} s for {steps} steps",
            *([f"{clock.tokens / steps:,.0f} tokens a step"] if clock.tokens else []),
            *([f"GiB reserved every 50 steps: {clock.reserved}"] if len(clock.reserved) > 1 else []),
        ],
    }


def benchmark(workload: str, options: argparse.Namespace) -> None:
    method, model, path = workload.split(":", 2)
    data, first = load_rows(method, path, options), None
    print(f"\n| {workload} | ms a step | speed | start-up, s | peak GiB allocated | ratio | reserved | |")
    print("| --- |" + " ---: |" * 6 + " --- |")
    # Liger replaces functions in the model's module for good.
    modeling = import_module("transformers.models.{0}.modeling_{0}".format(workloads.MODELS[model][0]))
    originals = dict(vars(modeling))
    for name in options.contestants:
        workloads.release_memory()
        result = race(name, method, model, data, options)
        vars(modeling).update(originals)
        first = first or result
        print(
            f"| {name} | {result['ms']:,.0f} | {first['ms'] / result['ms']:.2f}x | {result['start-up']:.1f} "
            f"| {result['allocated']:.2f} | {result['allocated'] / first['allocated']:.2f}x | {result['reserved']:.2f} "
            f"| {'; '.join(result['notes'])} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", help=f"METHOD:MODEL:FILE; the models are {', '.join(workloads.MODELS)}")
    parser.add_argument(
        "--contestants", nargs="+", choices=CONTESTANTS, default=["stock", "stock-liger", "unfused", "fused"]
    )
    parser.add_argument("--tokenizer", help="for a data file; without it, the files hold lengths")
    parser.add_argument("--batches", type=int, default=14)
    parser.add_argument("--passes", type=int, help="by default, what each contestant needs to reach a steady state")
    parser.add_argument("--max_steps", type=int, default=10_000, help="the planned length of the run")
    parser.add_argument("--max_length", type=int, default=1024)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the lengths")
    options = parser.parse_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "torch", torch.__version__)
    for workload in options.workloads:
        benchmark(workload, options)
