"""Decides what to switch on, from what the user asked, what the model can take and how long the run is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from trl_fused.kernels.head import backend_for
from trl_fused.model.anatomy import Anatomy
from trl_fused.model.layer_parts import takes_every_kernel
from trl_fused.plan.plan import LABELS, Plan, unfused
from trl_fused.runtime.check import Findings

# Rough costs on a recent GPU; docs/architecture.md says where they come from.
_COMPILE_SECONDS = 25
_SECONDS_SAVED_PER_ACTIVATION = 1.4e-10
_SECONDS_SAVED_BEYOND_KERNELS = 3e-11
_MIN_STEPS_FOR_GRAPHS = 5
_MIN_STEPS_FOR_MANY_GRAPHS = 200
_LAUNCH_BOUND_FLOPS_PER_LAYER = 1e12
_SHORT_RUN_MARGIN = 2  # its layers are uncompiled, and a few replays must earn back the capture


@dataclass(frozen=True)
class Request:
    """What the user asked for. None is "auto"."""

    fused: bool = True
    packing: bool | None = None
    cuda_graphs: bool | None = None
    compile: bool | None = None
    workspace_mib: float | None = None


@dataclass(frozen=True)
class Run:
    """What the caller knows of the run."""

    device: torch.device
    sharded: bool = False
    max_width: int | None = None  # of a padded batch
    micro_steps: int = 0
    batch_tokens: Sequence[int] = ()  # in each of a few packed batches
    obstacles: Mapping[str, str] = field(default_factory=dict)  # feature -> what in the set-up rules it out

    @property
    def tokens(self) -> int:
        """In a typical packed batch."""
        return sum(self.batch_tokens) // max(1, len(self.batch_tokens))


def make_plan(request: Request, run: Run, anatomy: Anatomy, findings: Findings) -> Plan:
    """Raises ValueError if the user forced something that can't be had."""
    obstacles = _obstacles(request, run, anatomy, findings)
    reasons = {}
    for feature, label in LABELS.items():
        wish = getattr(request, feature, None)
        if wish and obstacles[feature]:
            raise ValueError(f"fused_{feature}=True, but this run can't use {label}: {obstacles[feature]}. Use 'auto'.")
        reason = f"fused_{feature}=False" if wish is False else obstacles[feature]
        if reason := reason or (_not_worth(feature, run, anatomy) if wish is None else None):
            reasons[feature] = reason
    if "fused_head" in reasons:
        return unfused(reasons["fused_head"])
    return Plan(backend_for(run.device).name if anatomy.projections else "module", reasons)


def is_launch_bound(anatomy: Anatomy, tokens: int) -> bool:
    """Beyond this, the GPU takes longer to run a layer than Python takes to launch it."""
    # About 14 H^2 weights a layer. Counting them would go wrong for quantized or sharded ones.
    return 28 * anatomy.config.hidden_size**2 * tokens < _LAUNCH_BOUND_FLOPS_PER_LAYER


def min_bucket(run: Run) -> int:
    """A short run fills its batches up to one size: filler costs it less than capturing a graph for each size."""
    return max(run.batch_tokens, default=0) if run.micro_steps < _MIN_STEPS_FOR_MANY_GRAPHS else 0


def _obstacles(request: Request, run: Run, anatomy: Anatomy, findings: Findings) -> dict[str, str | None]:
    head = run.obstacles.get("fused_head") or findings.head_objection
    packing = head or run.obstacles.get("packing") or findings.packing_objection
    capture = (
        head
        or ("needs a CUDA device" if run.device.type != "cuda" else None)
        or ("needs packing" if packing or request.packing is False else None)
        or ("the weights are sharded" if run.sharded else None)
        or findings.capture_objection
    )
    graphs = capture or run.obstacles.get("cuda_graphs") or (None if anatomy.projections else "needs a plain head")
    compiling = capture or run.obstacles.get("compile")
    return {"fused_head": head, "packing": packing, "cuda_graphs": graphs, "compile": compiling}


def _not_worth(feature: str, run: Run, anatomy: Anatomy) -> str | None:
    if feature == "cuda_graphs":
        if run.micro_steps < _MIN_STEPS_FOR_GRAPHS:
            return "the run is too short to earn back capturing"
        tokens = _SHORT_RUN_MARGIN * min_bucket(run) or run.tokens
        return None if is_launch_bound(anatomy, tokens) else "the batches are too large to gain from them"
    if feature == "compile":
        activations = run.micro_steps * run.tokens * len(anatomy.layers) * anatomy.config.hidden_size
        # The layer kernels leave little to fuse, unless adapters add operations of their own.
        covered = not anatomy.is_peft and all(map(takes_every_kernel, anatomy.layer_parts.values()))
        saving = _SECONDS_SAVED_BEYOND_KERNELS if covered else _SECONDS_SAVED_PER_ACTIVATION
        if activations * saving < _COMPILE_SECONDS:
            return "the run is too short to earn back compiling"
    return None
