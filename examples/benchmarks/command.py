"""A step of `trl-fused dpo` against the same run from Python, both with their defaults, on a model in a folder.

python examples/benchmarks/command.py rows.jsonl --tokenizer NAME

Steps are timed as in step.py, and each run has a process of its own.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
import workloads
from step import GIB, Clock, Workload

import trl_fused
from trl_fused.cli.main import main
from trl_fused.runs.record import Record

SIZES = ((8, 1), (1, 8), (32, 1))  # batch, accumulation


def run(way: str, workload: Workload, folder: Path, data: str, pipe: Any) -> None:
    workloads.import_trainers()
    gpu, clock, model = torch.cuda.is_available(), Clock(workload), str(folder / "model")
    settings = {"per_device_train_batch_size": workload.batch, "gradient_accumulation_steps": workload.accumulation}
    settings |= {
        "max_length": 1024,
        "max_steps": workload.planned,
        "output_dir": tempfile.mkdtemp(dir=folder),
        "save_strategy": "no",
    }
    transformers.trainer.DEFAULT_CALLBACKS.append(clock)
    pipe.send("ready")
    pipe.recv()
    if way == "command":
        flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        assert (
            main(["dpo", "--model_name_or_path", model, "--dataset_name", data, "--disable_tqdm", "true", *flags]) == 0
        )
        plan = Record.load(Path(str(settings["output_dir"]))).plan
    else:
        args = trl_fused.DPOConfig(use_fused_loss=True, use_cpu=not gpu, bf16=gpu, disable_tqdm=True, **settings)
        trainer = trl_fused.DPOTrainer(model, args=args, train_dataset=trl_fused.load_preferences(data))
        trainer.train()
        plan = str(trainer.plan)
    pipe.send((clock.milliseconds()[0], torch.cuda.max_memory_allocated() / GIB if gpu else float("nan"), plan))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="pairs of conversations")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--model", default="qwen2-0.5b", choices=workloads.MODELS)
    parser.add_argument("--timed", type=int, default=20, help="steps, after as many as half of that")
    options, context, runs = parser.parse_args(), multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as name:
        for batch, accumulation in SIZES:
            workload = Workload(batch=batch, accumulation=accumulation, untimed=options.timed // 2, timed=options.timed)
            for way in ("python", "command"):
                ours, theirs = context.Pipe()
                process = context.Process(target=run, args=(way, workload, Path(name), options.data, theirs))
                process.start()
                theirs.close()
                runs.append((f"{batch} x {accumulation}", way, process, ours))
        workloads.save_model(options.model, options.tokenizer, Path(name, "model"))
        for *_, pipe in runs:
            pipe.recv()
        lines, plans = ["| batch | run from | ms | GiB allocated | the plan of the Python run |"], {}
        for size, way, process, pipe in runs:
            pipe.send("go")
            ms, gib, plan = pipe.recv()
            lines.append(f"| {size} | {way} | {ms:.1f} | {gib:.2f} | {plans.setdefault(size, plan) == plan} |")
            process.kill()
            process.join()
    print(*plans.values(), *lines, sep="\n")
