"""The head of one DPO step against its peers: reference forward, policy forward and backward, on 8,192 tokens.

python examples/benchmarks/head.py [--shapes qwen2-0.5b llama3-8b]
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import torch
from cut_cross_entropy import linear_cross_entropy
from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
from timing import LENGTH, SEQUENCES, SHAPES, Inputs, make_inputs, measure, print_machine
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction

from trl_fused import linear_logps
from trl_fused.kernels.head import Detail, score_hidden

Head = Callable[[Tensor, Tensor, Tensor], Tensor]
Result = tuple[Tensor | None, tuple[Tensor, ...]]  # log-probs and gradients
TRL = "TRL's head, with its logged metrics"


def full_logits(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy((hidden @ weight.t()).float(), targets, reduction="none")


def trl_head(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    metrics = ("entropy", "mean_logits", "is_top1") if torch.is_grad_enabled() else ()
    return ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32768, None, 1.0, metrics)[0]


def ours(hidden: Tensor, weight: Tensor, targets: Tensor, workspace_mib: float | None = None) -> Tensor:
    """As the trainers call it."""
    detail = Detail.METRICS if torch.is_grad_enabled() else Detail.LOGPS
    return score_hidden(hidden, weight, targets, detail=detail, workspace_mib=workspace_mib).logps


def dpo_step(head: Head, inputs: Inputs) -> Result:
    with torch.no_grad():
        reference = head(inputs.ref_hidden, inputs.ref_weight, inputs.targets)
    logps = head(inputs.hidden, inputs.weight, inputs.targets)
    chosen, rejected = (logps - reference).view(SEQUENCES, LENGTH).sum(1).chunk(2)
    loss = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()
    return logps.detach(), torch.autograd.grad(loss, [leaf for leaf in inputs[:2] if leaf.requires_grad])


def liger_step(inputs: Inputs) -> Result:
    hidden, ref_hidden = (each.unflatten(0, (SEQUENCES, LENGTH)) for each in (inputs.hidden, inputs.ref_hidden))
    targets = inputs.targets.view(SEQUENCES, LENGTH)
    loss = LigerFusedLinearDPOLoss()(inputs.weight, hidden, targets, None, ref_hidden, inputs.ref_weight)[0]
    return None, torch.autograd.grad(loss, [leaf for leaf in inputs[:2] if leaf.requires_grad])


def floor(inputs: Inputs, logits: Tensor) -> None:
    with torch.no_grad():
        torch.mm(inputs.ref_hidden, inputs.ref_weight.t(), out=logits)
        torch.mm(inputs.hidden, inputs.weight.t(), out=logits)
        torch.mm(logits, inputs.weight)
        if inputs.weight.requires_grad:
            torch.mm(logits.t(), inputs.hidden)


def errors(result: Result, truth: Result) -> str:
    """Mean absolute error of the log-probs, and the larger relative error of the two gradients."""
    gradient = max(
        ((ours.float() - true).norm() / true.norm()).item() for ours, true in zip(result[1], truth[1], strict=True)
    )
    return f"{'' if result[0] is None else f'{(result[0] - truth[0]).abs().mean():.1e}'} | {gradient:.1e}"


def benchmark(shape: str) -> None:
    trained = make_inputs(shape)
    frozen = trained._replace(weight=trained.weight.detach())
    wide = Inputs(*(part.detach().float().requires_grad_(part.requires_grad) for part in trained[:4]), trained.targets)
    truth = dpo_step(full_logits, wide)
    steps = {
        "full logits": partial(dpo_step, full_logits),
        "full logits, torch.compile": partial(dpo_step, torch.compile(full_logits, dynamic=False)),
        TRL: partial(dpo_step, trl_head),
        "Liger's DPO loss": liger_step,
        "Cut Cross-Entropy": partial(dpo_step, lambda *args: -linear_cross_entropy(*args, reduction="none")),
        "linear_logps": partial(dpo_step, linear_logps),
        "ours, with the logged metrics": partial(dpo_step, ours),
        "the same, no workspace limit": partial(dpo_step, partial(ours, workspace_mib=math.inf)),
    }
    accuracy = {name: errors(step(trained), truth) for name, step in steps.items()}
    del wide, truth
    logits = trained.hidden.new_empty(len(trained.hidden), len(trained.weight))
    steps = {"the matrix products alone": partial(floor, logits=logits), **steps}
    results = [measure({name: partial(step, inputs) for name, step in steps.items()}) for inputs in (trained, frozen)]

    print(f"\n| {shape} | trained: ms | speed | MiB | frozen: ms | speed | MiB | log-prob error | gradient error |")
    print("| --- |" + " ---: |" * 8)
    for name in steps:
        cells = [
            f"{each[name][0]:.1f} | {each[TRL][0] / each[name][0]:.2f}x | {each[name][1]:,.0f}" for each in results
        ]
        print(f"| {name} | {' | '.join(cells)} | {accuracy.get(name, '|')} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    shapes = parser.parse_args().shapes
    print_machine()
    for shape in shapes:
        torch.compiler.reset()
        benchmark(shape)
