"""Chooses the size of passes and their memory budget."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trl_fused.model.anatomy import Anatomy
from trl_fused.plan.facts import Facts, Workload
from trl_fused.plan.memory import MIB, Budget, Footprint, MemoryOptions
from trl_fused.plan.plan import Plan

_FILLS_THE_GPU = 2048  # tokens, from a graph
# With graphs, passes are sized by their activations too, within these multiples of that.
_PASS_BYTES, _LEAST, _MOST = 4096 * MIB, 0.875, 2
_GROWING_STEPS = (2.3, 2.8)  # likewise: the steps over which passes grow. Smaller ones gain too little for the memory.
_TILE = 128  # tokens, of a matrix product
_HIDES_THE_HOST = 8192  # tokens, at most, for a pass that Python launches or that gathers sharded weights
_WITHOUT_GRADIENTS, _MOST_WITHOUT_GRADIENTS = 16_384, 65_536  # tokens
_LAUNCH_BOUND_FLOPS_PER_LAYER = 1e12
_LARGE_STEP = 2  # times the tokens of a typical one
_MIN_STEPS_FOR_MANY_GRAPHS = 50
# The sizes of graphs, in sixteenths of the largest. Some are odd, so that two passes have more sums to fit a step.
_MANY_SIZES, _FEW_SIZES = (3, 6, 8, 10, 13, 15, 16), (10, 16)
_WHOLE_BATCH_SIZES = (4, 6, 8, 10, 11, 13, 16)  # closest together about a typical batch, which no schedule can change
_GRANULE = 16


@dataclass(frozen=True)
class Sizing:
    """Sizes are in tokens."""

    capacity: int  # examples are merged up to this
    scoring_capacity: int  # the same without gradients and graphs
    graph_sizes: tuple[int, ...]
    budget: Budget | None  # None: every layer is recomputed that the user's settings name
    notes: tuple[str, ...]


def launch_bound_tokens(anatomy: Anatomy) -> float:
    """Beyond this, the GPU takes longer to run a layer than Python takes to launch it."""
    # About 14 H^2 weights a layer. Counting them would go wrong for quantized or sharded ones.
    return _LAUNCH_BOUND_FLOPS_PER_LAYER / (28 * _hidden_size(anatomy) ** 2)


def wanted_tokens(workload: Workload, least: float | None = None) -> int:
    """A pass holds any example, is mostly not the shared prefix, and is no larger than a large step."""
    tokens = max(least or _FILLS_THE_GPU, workload.tokens_for_prefix)
    tokens = min(tokens, _LARGE_STEP * workload.step_tokens or tokens)
    return _round_up(max(tokens, workload.longest_example))


def choose_sizing(facts: Facts, plan: Plan, free: float, host: float, ceiling: float = math.inf) -> Sizing:
    """`free` bytes of the device and `host` bytes are to be had. Running out of memory lowers the `ceiling`."""
    set_up, workload, footprint = facts.set_up, _weighed(facts), facts.findings.footprint
    least: float = _FILLS_THE_GPU
    if facts.steps_in_lockstep or not plan.packing and set_up.device.type != "cpu":
        least = _HIDES_THE_HOST
    elif not (plan.cuda_graphs or set_up.images):
        least = max(least, _hiding_tokens(facts))
    # Padding takes about twice the tokens of a tree.
    wanted = wanted_tokens(workload, least) if plan.packing else _round_up(max(least, 2 * workload.longest_example))
    asked = facts.request.activation_mib
    limit = min(free if asked is None else asked * MIB, ceiling)
    if footprint is None:
        causes = "padded images, offloading, hooks, routers under use_reentrant"
        note = f"no activation budget ({causes}): gradient_checkpointing says what is recomputed"
        if set_up.takes_steps:
            return Sizing(wanted, wanted, (), None, (note,) * (plan.fused_head and plan.verified))
        tokens = scoring_tokens(facts, plan, limit)
        return Sizing(tokens, tokens, (), None, ())

    footprint = footprint if facts.steps_in_lockstep else footprint.on_whole_weights()
    if plan.cuda_graphs and plan.passes and not (facts.steps_in_lockstep or facts.findings.lacks_attention_kernel):
        wanted = _wanted_from_graphs(workload, footprint)
    target = min(footprint.peak(wanted, MemoryOptions()), limit) if asked is None else limit
    capacity = _fitting(wanted, footprint, target, MemoryOptions())
    permitted = len(facts.anatomy.layers) * set_up.checkpointing
    if facts.steps_in_lockstep:
        # Each further pass gathers the weights again, so recomputing comes first.
        whole = _round_up(_LARGE_STEP * workload.step_tokens * (1 if plan.packing else 2))
        capacity = max(capacity, _fitting(whole, footprint, limit, MemoryOptions(permitted)))
        target = min(footprint.peak(capacity, MemoryOptions()), limit) if asked is None else limit
    if set_up.images:
        # A vision tower keeps too much for such a pass to fit as it is, and recomputing costs less than more launches.
        hiding = int(_hiding_tokens(facts) * facts.image_weight)
        capacity = max(capacity, _fitting(hiding, footprint, target, MemoryOptions(permitted)))
    splits = plan.passes and not set_up.batch_objective
    largest = workload.longest_example if splits else workload.largest_batch
    sizes: tuple[int, ...] = ()
    if plan.cuda_graphs:
        capacity = max(1, capacity // _GRANULE * _GRANULE)
        many = workload.steps >= _MIN_STEPS_FOR_MANY_GRAPHS
        # A long run meets larger batches than the sample has.
        top = max(capacity * plan.passes, largest * (1.25 if many and not splits else 1))
        sizes = _graph_sizes(_round_up(top), (_MANY_SIZES if splits else _WHOLE_BATCH_SIZES) if many else _FEW_SIZES)

    budget = Budget(footprint, target, limit, host)
    memory = budget.memory_options(largest, permitted, plan.packing)
    notes = [f"batches stay whole for {set_up.batch_objective}"] if plan.passes and not splits else []
    notes.append(f"the largest {'example' if splits else 'batch'} in a sample {memory}")
    if (
        set_up.images
        and capacity > largest
        and (full := budget.memory_options(capacity, permitted, plan.packing)) != memory
    ):
        notes.append(f"a full pass {full}")
    notes += [f"an image token counts as {facts.image_weight:.1f}"] if facts.image_weight > 1 else []
    return Sizing(capacity, max(capacity, scoring_tokens(facts, plan, target)), sizes, budget, tuple(notes))


def scoring_tokens(facts: Facts, plan: Plan, free: float) -> int:
    """A pass without gradients holds one layer's activations: at most some 24 times its input, or its MLP's."""
    tokens: float = _WITHOUT_GRADIENTS
    if plan.packing and facts.set_up.device.type != "cpu":
        tokens = min(max(tokens, launch_bound_tokens(facts.anatomy)), _MOST_WITHOUT_GRADIENTS)
    return max(1, int(min(tokens, free / max(96 * _hidden_size(facts.anatomy), mlp_bytes(facts.anatomy)))))


def mlp_bytes(anatomy: Anatomy) -> int:
    """For each token, where nothing was measured: four wide tensors in float32."""
    width = getattr(anatomy.config, "intermediate_size", None)
    return 16 * width if isinstance(width, int) else 0


def _wanted_from_graphs(workload: Workload, footprint: Footprint) -> int:
    """A small model's kernels last microseconds, and gain from more tokens. A large one's need fewer.

    The size follows the step's without a jump, as that is known only from a sample.
    """
    step = workload.step_tokens / _FILLS_THE_GPU
    least = _FILLS_THE_GPU * min(max(step / 2, _LEAST), 1)
    most = _FILLS_THE_GPU * float(np.interp(step, _GROWING_STEPS, (1, _MOST)))
    tokens = min(most, max(least, footprint.tokens_within(_PASS_BYTES, MemoryOptions())))
    return wanted_tokens(workload, tokens // _TILE * _TILE)


def _graph_sizes(top: int, sixteenths: tuple[int, ...]) -> tuple[int, ...]:
    """A part of a tile takes as long as a whole one."""
    granule = _TILE if top >= 8 * _TILE else _GRANULE
    return tuple(sorted({min(top, _round_up(top * part / 16, granule)) for part in sixteenths}))


def _hiding_tokens(facts: Facts) -> float:
    """With so many, a pass that Python launches keeps the device busy."""
    return 0 if facts.set_up.device.type == "cpu" else min(launch_bound_tokens(facts.anatomy), _HIDES_THE_HOST)


def _fitting(tokens: int, footprint: Footprint, budget: float, memory: MemoryOptions) -> int:
    return max(1, tokens if footprint.peak(tokens, memory) <= budget else int(footprint.tokens_within(budget, memory)))


def _weighed(facts: Facts) -> Workload:
    """With each image token counted at its weight."""
    workload, more = facts.workload, facts.image_weight - 1
    example, batch = (math.ceil(more * tokens) for tokens in (workload.example_images, workload.batch_images))
    return replace(
        workload, longest_example=workload.longest_example + example, largest_batch=workload.largest_batch + batch
    )


def _hidden_size(anatomy: Anatomy) -> int:
    return getattr(anatomy.config, "hidden_size", 1024)


def _round_up(tokens: float, granule: int = _GRANULE) -> int:
    return max(1, math.ceil(tokens / granule)) * granule
