"""How far bf16 takes the log-probs and the gradient of long pairs from fp32's, unfused and fused. Needs a GPU.

python examples/benchmarks/long_fidelity.py

The exit status is 1 if a fused run is more than twice as far as the unfused one.
"""

import argparse
import sys
from typing import Any

import torch
import transformers
import workloads
from accelerate.state import AcceleratorState

RUNS: dict[str, dict[str, Any]] = {
    "fp32": {"bf16": False},
    "unfused": {"bf16": True},
    "fused": {"bf16": True, "use_fused_loss": True},
    "fused, offloading": {"bf16": True, "use_fused_loss": True, "fused_activation_mib": 1500},
}


class Gradients(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[torch.Tensor] = []

    def on_pre_optimizer_step(self, *args: Any, model: torch.nn.Module, **kwargs: Any) -> None:
        self.steps.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))


def train(options: argparse.Namespace, settings: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights don't move, so each step is one more sample of the error."""
    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = workloads.build_models("dpo", "llama-130m", torch.float32)
    arguments |= workloads.random_rows(options.pairs, options.length) | {"callbacks": [gradients := Gradients()]}
    settings = settings | {"per_device_train_batch_size": 1, "max_steps": options.pairs, "max_length": options.length}
    trainer = workloads.build_trainer(
        "dpo", False, arguments, learning_rate=0, max_grad_norm=0, logging_steps=1, **settings
    )
    trainer.train()
    logps = [[entry["logps/chosen"], entry["logps/rejected"]] for entry in trainer.state.log_history[:-1]]
    return torch.tensor(logps, dtype=torch.float64), torch.cat(gradients.steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16_384)
    parser.add_argument("--pairs", type=int, default=6)
    options = parser.parse_args()
    results = {name: train(options, settings) for name, settings in RUNS.items()}
    true_logps, true_gradient = results.pop("fp32")
    distances = {
        name: torch.tensor(
            [(logps - true_logps).square().mean().sqrt(), (gradient - true_gradient).norm() / true_gradient.norm()]
        )
        for name, (logps, gradient) in results.items()
    }
    print("| run | log-probs, root mean square | gradient, relative |")
    for name, (logps, gradient) in distances.items():
        print(f"| {name} | {logps:.3g} | {gradient:.3g} |")
    sys.exit(0 if all((distance <= 2 * distances["unfused"]).all() for distance in distances.values()) else 1)
