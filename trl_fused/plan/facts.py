"""What a plan is made from: what the user asked for, what the run is like, and what the check found."""

from dataclasses import dataclass

import torch

from trl_fused.kernels.head import Detail
from trl_fused.model.anatomy import Anatomy
from trl_fused.plan.memory import Footprint
from trl_fused.plan.request import Request


@dataclass(frozen=True)
class SetUp:
    """The circumstances of the run that can rule something out."""

    device: torch.device
    weights_stay: bool = True  # from the parallel strategy: whole and in place, with gradients that are ours to add to
    in_lockstep: bool = False  # likewise: every process must call the same modules
    accumulates: bool = False  # a step has several batches
    underway: bool = False  # the run has taken steps under another plan
    takes_steps: bool = True  # with a budget; otherwise it scores, or runs single passes
    max_width: int | None = None  # of a padded batch
    width_multiple: int = 1
    checkpointing: bool = False  # permitted
    images: bool = False
    inseparable: str | None = None  # the inputs of a sampled batch that can't be divided among its rows
    neftune: bool = False
    any_adapter_noise: bool = False  # an adapter's dropout may draw other numbers than on the padded batch
    full_logits: str | None = None  # what takes them
    fsdp_checkpointing: bool = False
    gradient_hooks: bool = False  # also an optimizer that steps within the backward pass
    module_hooks: bool = False  # the user's
    static_graph: bool = False  # DDP's
    debugging: bool = False
    offloading: bool = False  # TRL's or transformers' own
    router_loss: bool = False  # is trained on
    reentrant_routers: bool = False  # their loss gets no gradient from a layer that is recomputed
    liger: bool = False
    override: str | None = None  # a method of a subclass that must see the user's batches
    substep_callback: str | None = None  # one of the user's that acts between a step's batches
    batch_objective: str | None = None  # what is defined on a whole batch
    models_router_loss: bool = False  # the model's own auxiliary loss is trained on
    exact_sums: bool = True  # half-precision gradients of many passes are added up in float32
    detail: Detail = Detail.LOGPS  # of passes with gradients. The head has a kernel to compile for each.
    progress_bars: bool = False


@dataclass(frozen=True)
class Workload:
    """How long the run is, and the packed tokens of a sample of its rows."""

    steps: int = 0
    step_tokens: int = 0  # typical, for one process
    longest_example: int = 0
    largest_batch: int = 0
    shared_prefix: int = 0  # of all rows
    example_images: int = 0  # the most image tokens of an example
    batch_images: int = 0

    @property
    def tokens_for_prefix(self) -> int:
        """A pass of so many is mostly not the shared prefix."""
        return 4 * self.shared_prefix


@dataclass(frozen=True)
class ImageFindings:
    both_ways: bool = False  # an image's tokens see its later ones too
    tower_bytes: float = 0  # that the vision tower keeps for the backward pass, for each image token


@dataclass(frozen=True)
class Findings:
    """What the check learnt of the model. An obstacle says why something would be wrong."""

    head: str = "logits"
    head_obstacle: str | None = None
    packing_obstacle: str | None = None
    cutting_obstacle: str | None = None
    noisy: bool = False
    draws_numbers: bool = False  # with or without an effect
    lacks_attention_kernel: bool = False
    attention_needs_segments: bool = False  # as PyTorch's own can't take the row under a mask either
    waits_for_device: bool = False
    unfolds: bool = False  # the tree, for its recurrent mixers
    footprint: Footprint | None = None
    images: ImageFindings | None = None  # if they were packed
    gathered: bool = False  # sharded weights are whole for each step. Known from the first step on.
    gathering_obstacle: str | None = None


@dataclass(frozen=True)
class Facts:
    request: Request
    set_up: SetUp
    workload: Workload
    anatomy: Anatomy
    findings: Findings

    @property
    def steps_in_lockstep(self) -> bool:
        return self.set_up.in_lockstep and not self.findings.gathered

    @property
    def image_weight(self) -> float:
        """How many tokens of text keep as much memory as a token of an image, with its part of the vision tower."""
        footprint, images = self.findings.footprint, self.findings.images
        if footprint is None or images is None:
            return 1
        return 1 + images.tower_bytes / max(1, footprint.layers * footprint.layer)
