"""Whole optimizer steps through `trainer.train()`, with TRL's defaults, on rows that the contestant hasn't seen.

python examples/benchmarks/step.py                      # every workload but the long ones, stock against fused
python examples/benchmarks/step.py dpo kto:fused --data rows.jsonl --tokenizer NAME

Name a WORKLOAD, or WORKLOAD:CONTESTANT,CONTESTANT. Each contestant has a process of its own and the device to itself.
It begins a run that is planned for 7,767 steps. The steps after the tenth are timed, with any stall among them; slow
workloads start the clock earlier. The untimed steps' logs are compared with the first contestant's, as in `compare`.
"""

import argparse
import multiprocessing
import os
import resource
import socket
import time
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import one_rank
import torch
import transformers
import vision
import workloads
from accelerate import PartialState

from trl_fused.cli.compare.verdict import differences

GIB = 2**30
RANKS = 8
CONTESTANTS: dict[str, dict[str, Any]] = {
    "stock": {},
    "stock-liger": {"use_liger_kernel": True},
    "stock-keeping": {"gradient_checkpointing": False},
    "stock-quarters": {"gradient_checkpointing": False},  # each batch as four accumulated ones, so that it fits
    "stock-flat": {"gradient_checkpointing": False, "padding_free": True},  # SFT's
    "stock-halves": {},  # each batch as two accumulated ones: other rounding, and a router's loss for each half
    "stock-copies": {},  # a row for each turn of a conversation
    "unfused": {},
    "fused": {"use_fused_loss": True},
    "stock-old-gpu": {"bf16": False, "fp16": True},
    "fused-old-gpu": {"use_fused_loss": True, "bf16": False, "fp16": True},  # without our kernels
    "fused-rounding": {"use_fused_loss": True, "keep_small_updates": False},  # as stock rounds
}


@dataclass(frozen=True)
class Workload:
    method: str = "dpo"
    model: str = "qwen2-0.5b"
    batch: int = 8
    accumulation: int = 1
    system: int = 0  # tokens of a system prompt that all rows share
    length: int | None = None  # of every sequence, in random words
    prompt_share: float = 0.25  # of that length
    turns: int = 0  # of the assistant, with reasoning, in each answer
    images: bool = False
    ddp: bool = False
    sharding: str | None = None  # "fsdp2", as one rank of eight; "fsdp2-alone", "zero2" or "zero3", on one real process
    fp32: bool = False
    wide_weights: bool = False  # in float32, under bf16's autocast, as a model's name gives them
    fixed_experts: bool = False  # gpt-oss's routers always choose the same ones
    memory_gib: float | None = None  # that the process is held to, unless it runs stock TRL
    untimed: int = 10
    timed: int = 14
    epochs: int = 1  # the same steps of each are timed
    planned: int = 7767

    @property
    def bf16(self) -> bool:
        return torch.cuda.is_available() and not self.fp32


def _long(length: int, model: str = "llama3-8b-lora", **settings: Any) -> Workload:
    return Workload(model=model, batch=1, length=length, **{"untimed": 1, "timed": 2} | settings)


WORKLOADS = {
    "dpo": Workload(),
    "dpo-1x8": Workload(batch=1, accumulation=8),
    "dpo-ddp": Workload(ddp=True),
    "dpo-128x1": Workload(batch=128, timed=12),
    "dpo-system": Workload(system=2048),
    "dpo-equal": Workload(length=1024, prompt_share=0.02),
    "dpo-ten-steps": Workload(untimed=0, timed=10, planned=10),
    "dpo-equal-ten-steps": Workload(length=1024, prompt_share=0.02, untimed=0, timed=10, planned=10),
    "kto": Workload("kto"),
    "cpo": Workload("cpo"),
    "orpo": Workload("orpo"),
    "sft": Workload("sft"),
    "reward": Workload("reward"),
    "sft-lora": Workload("sft", "llama3-8b-lora", timed=12),
    "reward-lora": Workload("reward", "llama3-8b-lora", timed=12),
    "lora": Workload(model="llama3-8b-lora", timed=12),
    "lora-2x4": Workload(model="llama3-8b-lora", batch=2, accumulation=4, timed=12),
    "lora-two-epochs": Workload(model="llama3-8b-lora", timed=12, epochs=2),
    "qlora": Workload(model="llama3-8b-qlora", timed=12),
    "qwen3.5": Workload(model="qwen3.5-0.8b", timed=12),
    "lfm2": Workload(model="lfm2-1.2b", timed=12),
    "gemma3": Workload(model="gemma3-1b", timed=12),
    "gpt-oss": Workload(model="gpt-oss-cut-lora", timed=12),
    "qwen3-moe": Workload(model="qwen3-moe-cut-lora", timed=12),
    "qwen2.5-vl": Workload(model="qwen2.5-vl-3b", images=True, untimed=2, timed=2),  # stock takes 20 s a step
}
ON_REQUEST = {
    "gpt-oss-fp32": Workload(model="gpt-oss-cut-lora", fp32=True, timed=1),
    "gpt-oss-fixed-experts": Workload(model="gpt-oss-cut-lora", fixed_experts=True, timed=1),
    "gpt-oss-fp32-fixed-experts": Workload(model="gpt-oss-cut-lora", fp32=True, fixed_experts=True, timed=1),
    "lora-32x1": Workload(model="llama3-8b-lora", batch=32, untimed=2, timed=1),
    "lora-32x1-20gib": Workload(model="llama3-8b-lora", batch=32, untimed=2, timed=1, memory_gib=20),
    "fp32-weights": Workload(wide_weights=True),
    "old-gpu": Workload(wide_weights=True),  # for the contestants of that name
    "qwen3.5-ten-steps": Workload(model="qwen3.5-0.8b", untimed=0, timed=10, planned=10),
    "fsdp2": Workload(sharding="fsdp2"),
    "fsdp2-alone": Workload(sharding="fsdp2-alone", wide_weights=True),  # whose logs should be fp32-weights'
    "fsdp2-8b": Workload(model="llama3-8b", sharding="fsdp2", untimed=3, timed=4),
    "fsdp2-lora": Workload(model="llama3-8b-lora", sharding="fsdp2", untimed=3, timed=4),
    "fsdp2-lora-held": Workload(model="llama3-8b-lora", sharding="fsdp2", untimed=3, timed=4, memory_gib=13.6),
    "zero2": Workload(sharding="zero2"),
    "zero3-lora": Workload(model="qwen3-4b-lora", sharding="zero3", untimed=3, timed=4),
    "turns": Workload(batch=2, turns=8, untimed=4, timed=8),
    "16k": _long(16_384),
    "16k-22gib": _long(16_384, memory_gib=22),
    "16k-22gib-logs": _long(16_384, memory_gib=22, untimed=3, timed=1),
    "32k-qlora-22gib": _long(32_768, "llama3-8b-qlora", memory_gib=22, untimed=0, timed=1),
    "32k-46gib": _long(32_768, memory_gib=46, untimed=0, timed=1),
    "64k-46gib": _long(65_536, memory_gib=46, untimed=0, timed=1),
    "128k-76gib": _long(131_072, memory_gib=76, untimed=0, timed=1),
    "cpu": Workload(model="llama-8m", untimed=1, timed=3),
    "cpu-sft": Workload("sft", "llama-8m", untimed=1, timed=3),
    "cpu-reward": Workload("reward", "llama-8m", untimed=1, timed=3),
    "cpu-images": Workload(model="tiny", images=True, batch=2, untimed=1, timed=1),
}


@dataclass(eq=False)
class Clock(transformers.TrainerCallback):
    workload: Workload
    marks: dict[int, float] = field(default_factory=lambda: {0: time.perf_counter()})

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A sharded model is built whole on the device here, where a user's comes from the host."""
        if self.workload.sharding:
            workloads.release_memory()
            self.hold_memory()

    def hold_memory(self) -> None:
        if self.workload.memory_gib:
            torch.cuda.set_per_process_memory_fraction(self.workload.memory_gib * GIB / torch.cuda.mem_get_info()[1])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        steps = self.workload.untimed + self.workload.timed
        if state.global_step % steps in (0, self.workload.untimed):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.marks[state.global_step] = time.perf_counter()
        if state.global_step == self.workload.untimed:
            one_rank.MOVED.clear()
        control.should_log |= state.global_step <= self.workload.untimed
        control.should_training_stop = state.global_step == steps * self.workload.epochs

    def milliseconds(self) -> list[float]:
        """A step's mean, in each epoch. If no step is untimed, it includes the start-up."""
        steps, timed = self.workload.untimed + self.workload.timed, self.workload.timed
        ends = range(steps, steps * self.workload.epochs + 1, steps)
        return [1e3 * (self.marks[end] - self.marks[end - timed]) / timed for end in ends]


def load_rows(workload: Workload, contestant: str, options: argparse.Namespace) -> dict[str, Any]:
    # KTO makes two rows of a pair. Trainers drop a few rows, and only a second epoch must come at an exact step.
    count = (workload.untimed + workload.timed) * workload.batch * workload.accumulation
    count = count // (2 if workload.method == "kto" else 1) + (0 if workload.length else count // 4 + 8)
    if workload.images:
        return vision.vision_rows(count, options.data, options.tokenizer, workload.model == "tiny")
    if workload.turns:
        return workloads.conversations(options.data, options.tokenizer, count, workload.turns, "copies" in contestant)
    if options.data is None or workload.length:
        rows = workloads.random_rows(count, workload.length, workload.prompt_share, workload.system)
    else:
        rows = workloads.rows_of_file(options.data, options.tokenizer, count, workload.system)
    if workload.method == "sft":
        rows["train_dataset"] = rows["train_dataset"].remove_columns("rejected").rename_column("chosen", "completion")
    return rows


def join_process_group() -> None:
    """One process, which accelerate takes for several."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    PartialState.use_distributed = True


def sharding_settings(engine: str) -> dict[str, Any]:
    one_rank.pretend(RANKS) if engine == "fsdp2" else join_process_group()
    if engine.startswith("fsdp2"):
        return {"fsdp": True, "fsdp_config": {"version": 2}}
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    own = {"zero_optimization": {"stage": int(engine[-1])}, "bf16": {"enabled": "auto"}}
    return {"deepspeed": dict.fromkeys(auto, "auto") | own}


def race(workload: Workload, contestant: str, rows: dict[str, Any], **settings: Any) -> dict[str, Any]:
    gpu = torch.cuda.is_available()
    if workload.ddp:
        join_process_group()
    if workload.sharding:
        settings |= sharding_settings(workload.sharding)
    if contestant == "fused-old-gpu":
        torch.cuda.get_device_capability = lambda device=None: (7, 5)
    if workload.images:
        models = vision.vision_model(rows["processing_class"], workload.model == "tiny")
    else:
        dtype = torch.bfloat16 if workload.bf16 and not workload.wide_weights else torch.float32
        models = workloads.build_models(workload.method, workload.model, dtype)
    for layer in models["model"].model.layers if workload.fixed_experts else ():
        layer.mlp.router.bias.data[layer.mlp.router.top_k :] = -100
    workloads.release_memory()
    if "stock" in contestant:
        workload = replace(workload, memory_gib=None)
    if parts := {"stock-halves": 2, "stock-quarters": 4}.get(contestant):
        workload = replace(workload, batch=workload.batch // parts, accumulation=parts * workload.accumulation)
    if contestant == "stock-copies":
        workload = replace(workload, batch=workload.batch * workload.turns)
    settings |= {"per_device_train_batch_size": workload.batch, "gradient_accumulation_steps": workload.accumulation}
    length = workload.system + workload.images * vision.IMAGE_TOKENS + (workload.length or 1024)
    settings |= {"max_steps": workload.planned, "max_length": None if workload.turns else length, "bf16": workload.bf16}
    clock = Clock(workload)
    if not workload.sharding:
        clock.hold_memory()
    arguments = {**models, **rows, "callbacks": [clock]}
    trainer = workloads.build_trainer(
        workload.method, "stock" in contestant, arguments, **settings | CONTESTANTS[contestant]
    )
    built = time.perf_counter() - clock.marks[0]
    rows_in_epoch = (workload.untimed + workload.timed) * workload.batch * workload.accumulation
    # The loader gives this rank every eighth batch.
    batches = (range(start, start + workload.batch) for start in range(0, rows_in_epoch, workload.batch))
    order = [row for batch in batches for _ in range(trainer.args.world_size) for row in batch]
    trainer.train_dataset = trainer.train_dataset.select(order)
    trainer.train()
    assert not workload.ddp or isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return {
        "ms": clock.milliseconds(),
        "built": built,
        "moved": {kind: count / workload.timed / 1e9 for kind, count in one_rank.MOVED.items()},
        "untimed": clock.marks[workload.untimed] - clock.marks[0],
        "allocated": torch.cuda.max_memory_allocated() / GIB if gpu else float("nan"),
        "reserved": torch.cuda.max_memory_reserved() / GIB if gpu else float("nan"),
        "host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB,
        "logs": [entry for entry in trainer.state.log_history[:-1] if entry["step"] <= workload.untimed],
    }


def contest(workload: Workload, contestant: str, options: argparse.Namespace, pipe: Any) -> None:
    """Gets ready beside the others, and then waits for its turn."""
    warnings.filterwarnings("ignore", category=FutureWarning)
    transformers.logging.set_verbosity_error()
    rows = load_rows(workload, contestant, options)
    workloads.import_trainers()
    pipe.send("ready")
    pipe.recv()
    pipe.send(race(workload, contestant, rows))


def verdict(logs: list[dict[str, float]], others: list[dict[str, float]], bf16: bool) -> str:
    if logs is others or not logs:
        return ""
    names = logs[0].keys() & others[0].keys() - {"epoch"}
    curves = ({name: {entry["step"]: entry[name] for entry in each} for name in names} for each in (others, logs))
    off = [each for each in differences(*curves, "half" if bf16 else "full") if not each.agrees]
    return ", ".join(f"{each.metric} is off by {each.largest:.3g}" for each in off) or "SAME"


def report(name: str, contestant: str, result: dict[str, Any], first: dict[str, Any]) -> None:
    times = ", then ".join(f"{each:,.1f}" for each in result["ms"])
    cells = [name, contestant, times, f"{first['ms'][0] / result['ms'][0]:.2f}x", f"{result['built']:.1f}"]
    cells += [f"{result['untimed']:.1f}", *(f"{result[key]:.2f}" for key in ("allocated", "reserved", "host"))]
    workload = (WORKLOADS | ON_REQUEST)[name]
    if workload.sharding == "fsdp2":
        moved = ", ".join(f"{size:.3g} GB {kind}" for kind, size in result["moved"].items())
        cells.append(f"{moved} in a step; {one_rank.estimates(result['ms'][0], sum(result['moved'].values()))}")
    else:
        cells.append("" if workload.turns else verdict(result["logs"], first["logs"], workload.bf16))
    print(f"| {' | '.join(cells)} |", flush=True)
    for entry in result["logs"] if name.endswith("-logs") else ():
        print({key: entry[key] for key in ("step", "loss", "grad_norm", "logps/chosen", "rewards/margins")})


def main(entry: Any = contest) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS | ON_REQUEST))
    parser.add_argument("--data", help="pairs of conversations; without it, random words")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for --data")
    options, context, races = parser.parse_args(), multiprocessing.get_context("spawn"), []
    for name, _, contestants in (each.partition(":") for each in options.workloads):
        for contestant in (contestants or "stock,fused").split(","):
            ours, theirs = context.Pipe()
            process = context.Process(target=entry, args=((WORKLOADS | ON_REQUEST)[name], contestant, options, theirs))
            process.start()
            theirs.close()
            races.append((name, contestant, process, ours))
    for *_, pipe in races:
        pipe.recv()
    print("| workload | contestant | ms | speed | s to build | s untimed | GiB allocated | reserved | host | logs |")
    firsts: dict[str, dict[str, Any]] = {}
    for name, contestant, process, pipe in races:
        pipe.send("go")
        try:
            result = pipe.recv()
            report(name, contestant, result, firsts.setdefault(name, result))
        except EOFError:
            print(f"| {name} | {contestant} | failed |", flush=True)
        process.kill()  # Tearing a process down takes seconds.
        process.join()


if __name__ == "__main__":
    main()
