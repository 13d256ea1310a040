"""How far bf16 takes a DPO run from the fp32 run, unfused and fused with everything on. Needs a GPU.

python examples/benchmarks/fidelity.py lengths.csv

All three runs keep fp32 weights, as TRL does by default. The distance is the root mean square over the steps.
The exit status is 1 if the fused run is more than twice as far as the unfused one.
"""

import argparse
import sys
from typing import Any

import torch
import workloads

METRICS = ("loss", "logps/chosen", "logps/rejected", "grad_norm")
RUNS: dict[str, dict[str, Any]] = {
    "fused": {"bf16": True, "use_fused_loss": True, "fused_cuda_graphs": True, "fused_compile": True},
    "unfused": {"bf16": True},
    "fp32": {"bf16": False},
}


def train(options: argparse.Namespace, settings: dict[str, Any]) -> torch.Tensor:
    """[steps, metrics]."""
    workloads.release_memory()
    # Half as many batches as steps: the model can learn rows that it sees again, so the loss moves.
    rows = workloads.rows_of_lengths(options.lengths, options.steps // 2 * workloads.BATCH, 1024)
    arguments = workloads.build_models("dpo", options.model, torch.float32)
    arguments |= {"train_dataset": rows, "processing_class": workloads.word_tokenizer()}
    trainer = workloads.build_trainer("dpo", False, arguments, max_steps=options.steps, logging_steps=1, **settings)
    trainer.train()
    print(trainer.plan)
    return torch.tensor([[entry[name] for name in METRICS] for entry in trainer.state.log_history[:-1]]).double()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths")
    parser.add_argument("--model", choices=workloads.MODELS, default="qwen2-0.5b")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    curves = {name: train(options, settings) for name, settings in RUNS.items()}
    unfused, fused = ((curves[name] - curves["fp32"]).square().mean(0).sqrt() for name in ("unfused", "fused"))
    print(
        "\n| metric | fp32: first step | last step | unfused bf16's distance | fused bf16's | ratio |\n| --- |"
        + " ---: |" * 5
    )
    for name, first, last, plain, ours in zip(
        METRICS, curves["fp32"][0], curves["fp32"][-1], unfused, fused, strict=True
    ):
        print(f"| {name} | {first:.4g} | {last:.4g} | {plain:.3g} | {ours:.3g} | {ours / plain:.2f} |")
    sys.exit(0 if (fused <= 2 * unfused).all() else 1)
