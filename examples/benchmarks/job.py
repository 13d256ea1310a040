"""A whole job: `trl dpo` against `trl-fused dpo`, with default flags and empty caches, on a model in a folder.

python examples/benchmarks/job.py rows.jsonl --tokenizer NAME

The file's rows come again under numbered prompts. Each command takes 210 steps on all of them. Its start, up to the
tenth step, and its end, with the last checkpoint and the model, are timed whole. The other 200 steps stand for the rest
of one epoch, without its periodic checkpoints.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter as now

import tokenizing
import torch
import workloads

COMMANDS = {"trl": ["-c", "from trl.cli import main; main()"], "trl-fused": ["-m", "trl_fused.cli"]}
LOGGED_EVERY = 10  # steps


def prepare(folder: Path, options: argparse.Namespace) -> None:
    (folder / "rows").mkdir()
    with (folder / "rows" / "train.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in tokenizing.numbered(options.data, options.rows))
    workloads.save_model(options.model, options.tokenizer, folder / "model")


def run(command: str, folder: Path, options: argparse.Namespace) -> str:
    own = Path(tempfile.mkdtemp(dir=folder))
    flags = {"model_name_or_path": folder / "model", "dataset_name": folder / "rows", "output_dir": own / "out"}
    words = [f"--{name}={value}" for name, value in (flags | {"max_length": 1024, "max_steps": options.steps}).items()]
    words += [] if torch.cuda.is_available() else ["--use_cpu=true", "--bf16=false"]
    caches = {name: str(own / name) for name in ("HF_DATASETS_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    environment, start = os.environ | caches | {"PYTHONUNBUFFERED": "1"}, now()
    with subprocess.Popen(
        [sys.executable, *COMMANDS[command], "dpo", *words], stdout=subprocess.PIPE, env=environment
    ) as process:
        logs = [now() for line in process.stdout or () if b"'grad_norm'" in line]
    assert process.returncode == 0 and len(logs) == options.steps // LOGGED_EVERY
    first, step, last = logs[0] - start, (logs[-1] - logs[0]) / (options.steps - LOGGED_EVERY), now() - logs[-1]
    whole = first + step * (options.rows / workloads.BATCH - LOGGED_EVERY) + last
    return f"| {command} | {first:.1f} | {1e3 * step:.1f} | {last:.1f} | {whole:,.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="pairs of conversations")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--model", default="qwen2-0.5b", choices=workloads.MODELS)
    parser.add_argument("--rows", type=int, default=62_000)
    parser.add_argument("--steps", type=int, default=210)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        prepare(Path(name), options)
        lines = [run(command, Path(name), options) for command in COMMANDS]
    print("| command | s to step 10 | ms a step | s to the end | s for an epoch |", *lines, sep="\n")
