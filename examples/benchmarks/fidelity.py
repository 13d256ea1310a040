"""How far bf16 takes a DPO run from the fp32 run, unfused and fused. Needs a GPU.

python examples/benchmarks/fidelity.py

All runs keep fp32 weights, as TRL does by default. The distance is the root mean square over the steps.
The exit status is 1 if a fused run is more than twice as far as the unfused one.
"""

import argparse
import sys
from typing import Any

import torch
import workloads

METRICS = ("loss", "logps/chosen", "logps/rejected", "grad_norm")
RUNS: dict[str, dict[str, Any]] = {
    "fused": {"bf16": True, "use_fused_loss": True},
    "unfused": {"bf16": True},
    "fp32": {"bf16": False},
}


def train(options: argparse.Namespace, settings: dict[str, Any]) -> torch.Tensor:
    """[steps, metrics]."""
    workloads.release_memory()
    # Half as many batches as steps: the model can learn rows that it sees again, so the loss moves.
    rows = workloads.random_rows(options.steps // 2 * workloads.BATCH)
    arguments = workloads.build_models("dpo", options.model, torch.float32) | rows
    trainer = workloads.build_trainer("dpo", False, arguments, max_steps=options.steps, logging_steps=1, **settings)
    trainer.train()
    print(trainer.plan)
    return torch.tensor([[entry[name] for name in METRICS] for entry in trainer.state.log_history[:-1]]).double()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=workloads.MODELS, default="qwen2-0.5b")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    curves = {name: train(options, settings) for name, settings in RUNS.items()}
    truth = curves.pop("fp32")
    distances = {name: (curve - truth).square().mean(0).sqrt() for name, curve in curves.items()}
    columns = {"fp32: first step": truth[0], "fp32: last step": truth[-1], **distances}
    print(f"\n| metric | {' | '.join(columns)} |\n| --- |" + " ---: |" * len(columns))
    for name, *cells in zip(METRICS, *columns.values(), strict=True):
        print(f"| {name} | {' | '.join(f'{cell:.4g}' for cell in cells)} |")
    sys.exit(0 if all((distance <= 2 * distances["unfused"]).all() for distance in distances.values()) else 1)
