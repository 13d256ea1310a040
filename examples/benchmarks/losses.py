"""Each loss module against Liger's of the same name: forward and backward on 8,192 tokens, with a trained head.

python examples/benchmarks/losses.py [--shape qwen2-0.5b]

For DPO and KTO, both sides' time includes the reference's pass through the head.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from liger_kernel import chunked_loss
from timing import LENGTH, SEQUENCES, SHAPES, Inputs, make_inputs, measure, print_machine
from torch import Tensor

import trl_fused

NAMES = ("DPO", "KTO", "CPO", "SimPO", "ORPO")


def ours(name: str, inputs: Inputs) -> Tensor:
    reference = {}
    if name in ("DPO", "KTO"):
        logps = trl_fused.linear_logps(inputs.ref_hidden, inputs.ref_weight, inputs.targets).sum(1)
        reference = dict(zip(("ref_chosen_logps", "ref_rejected_logps"), logps.chunk(2), strict=True))
    return getattr(trl_fused, f"FusedLinear{name}Loss")()(
        inputs.hidden, inputs.weight, inputs.targets, **reference
    ).loss


def liger(name: str, inputs: Inputs) -> Tensor:
    module = getattr(chunked_loss, f"LigerFusedLinear{name}Loss")
    reference = {"ref_input": inputs.ref_hidden, "ref_weight": inputs.ref_weight} if name in ("DPO", "KTO") else {}
    if name == "KTO":
        desirable = torch.arange(SEQUENCES, device="cuda") < SEQUENCES // 2
        reference |= {"preference_labels": desirable, "kl": torch.zeros(1, device="cuda")}
        return module(use_ref_model=True)(inputs.hidden, inputs.weight, inputs.targets, **reference)[0]
    return module()(inputs.weight, inputs.hidden, inputs.targets, **reference)[0]


def step(loss: Callable[[str, Inputs], Tensor], name: str, inputs: Inputs) -> None:
    torch.autograd.grad(loss(name, inputs), inputs[:2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2-0.5b")
    parser.add_argument("--losses", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    flat = make_inputs(options.shape)
    rows = {name: getattr(flat, name).unflatten(0, (SEQUENCES, LENGTH)) for name in ("hidden", "ref_hidden", "targets")}
    inputs = flat._replace(**rows)
    print_machine()
    print("\n| loss | Liger: ms | MiB | ours: ms | MiB | speed |\n| --- |" + " ---: |" * 5)
    for name in options.losses:
        torch.compiler.reset()
        theirs, own = measure({loss.__name__: partial(step, loss, name, inputs) for loss in (liger, ours)}).values()
        cells = " | ".join(f"{ms:.1f} | {mib:,.0f}" for ms, mib in (theirs, own))
        print(f"| {name} | {cells} | {theirs[0] / own[0]:.2f}x |")
