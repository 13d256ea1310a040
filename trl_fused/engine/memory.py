"""How large passes are and what they may keep: from the free memory, and less once it has run out."""

import math
import os
import warnings
from collections.abc import Callable

import psutil

from trl_fused.batch import Examples, PassSizes
from trl_fused.batch.tree import tree_size
from trl_fused.compat.devices import autocast_dtype, free_bytes
from trl_fused.engine.parallel.gathered import Gathered
from trl_fused.engine.parallel.single import Pending, Single
from trl_fused.engine.scorer import Scorer
from trl_fused.model.fingerprint import has_users_forward
from trl_fused.plan.memory import MIB, Budget, MemoryOptions
from trl_fused.plan.plan import Plan
from trl_fused.plan.sizing import Sizing, choose_sizing
from trl_fused.runtime.casts import Watched, WeightCasts

_HEAD_BYTES = 256 * MIB
_HOST_SHARE = 0.75  # of the available host memory, for all processes of a machine together
_LOWERING = 0.7


class PassMemory:
    """The first of `scorers` is the policy's. `plan` gives the plan that they share."""

    def __init__(self, scorers: list[Scorer], plan: Callable[[], Plan], watched: Watched | None) -> None:
        self._watched = watched
        self._scorers, self._policy, self._plan, self._set_up = scorers, scorers[0], plan, scorers[0].set_up
        local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._host = _HOST_SHARE * psutil.virtual_memory().available / local_processes
        self._host *= self._set_up.device.type == "cuda"
        self._free = self._ceiling = self._most_scored = math.inf
        self._warned = self._has_run_out = False
        self._casts: list[WeightCasts] = []  # one for each model
        self.parallel: Single = self._policy.run.parallel  # of steps in passes
        self.resize()

    def resize(self) -> None:
        self.sizing: Sizing = choose_sizing(self._policy.facts, self._plan(), self._free, self._host, self._ceiling)
        for scorer in self._scorers:
            scorer.budget = self.sizing.budget

    def fit(self, has_optimizer_state: bool) -> None:
        """To the memory that gradients and an optimizer like Adam will leave free."""
        left = self._left(self.parallel, has_optimizer_state) + sum(each.size * each.are_made for each in self._casts)
        self._plan_for(left)
        casts, budget = self._casts or self._new_casts(), self.sizing.budget
        left -= sum(each.size for each in casts)
        # Casts take only memory that no activation would have had.
        if casts and budget is not None and budget.target <= self.parallel.usable_bytes(left):
            self._use(casts)
            self._plan_for(left)
        else:
            self._use([])

    @property
    def cast_bytes(self) -> int:
        return sum(each.size for each in self._casts)

    def end_run(self) -> None:
        """Graphs must be gone."""
        self.parallel.end_run()
        for each in self._casts:
            each.release()

    def has_room_for(self, gathered: Gathered) -> bool:
        """Whole weights must leave as much as they take, and enough for twice the longest example of the sample."""
        facts, left = self._policy.facts, self._left(gathered, has_optimizer_state=False)
        workload, footprint = facts.workload, facts.findings.footprint
        assert footprint is not None
        tokens = 2 * (workload.largest_batch if self._set_up.batch_objective else workload.longest_example)
        least = footprint.on_whole_weights().peak(
            tokens, MemoryOptions(len(facts.anatomy.layers) * self._set_up.checkpointing)
        )
        return gathered.whole_bytes() <= left and least <= gathered.usable_bytes(left)

    def tokens_of(self, examples: Examples) -> int:
        branches, policy = examples.sequences.unfolded()[0], self._policy
        return (
            tree_size(branches.keys(policy.facts.image_weight)) if policy.plan.packing else branches.input_ids.numel()
        )

    def pass_sizes(self, differentiable: bool) -> PassSizes:
        fixed, sizing = self._policy.graph_sizes, self.sizing
        capacity = sizing.capacity if differentiable or fixed else int(min(sizing.scoring_capacity, self._most_scored))
        packed = all(each.plan.packing for each in self._scorers)
        return PassSizes(capacity, packed, fixed, self._set_up.width_multiple, self._policy.facts.image_weight)

    def lower(self, examples: Examples, splittable: bool, differentiable: bool) -> bool:
        """After a pass on `examples` ran out of memory. False if nothing is left that would make it smaller."""
        policy, budget = self._policy, self.sizing.budget
        tokens = self.tokens_of(examples)
        if policy.parallel.in_lockstep:
            return False
        self._has_run_out = True
        if self._casts:
            limit = "the weights cast in each pass"
            self._use([])
        elif budget is None:
            if differentiable or not splittable:
                return False
            self._most_scored = _LOWERING * min(tokens, self._most_scored)
            limit = f"passes of up to {int(self._most_scored):,} tokens"
        elif self._lower_ceiling(budget, tokens, splittable, differentiable):
            limit = f"activations within {self._ceiling / MIB:,.0f} MiB"
        else:
            return False
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Out of memory in a pass of {tokens:,} tokens. The step is done again with {limit}, and less if need "
                "be. Its result doesn't change, unless the loss keeps state from call to call.",
                stacklevel=1,
            )
        return True

    def explain(self, examples: Examples, name: Callable[[Examples], str]) -> str:
        """Why a pass that ran out of memory is the end, and what the user can do."""
        set_up, remedies = self._set_up, ["lower max_length", "train a LoRA or QLoRA adapter"]
        if not set_up.checkpointing:
            remedies.insert(0, "set gradient_checkpointing=True")
        elif set_up.device.type == "cuda":
            remedies.append(f"free host memory, of which offloading takes at most {_HOST_SHARE:.0%}")
        if self._policy.parallel.in_lockstep:
            what = "On sharded weights, running out of memory is an error"
            remedies.insert(0, "lower fused_activation_mib")
        elif len(examples) > 1:
            whole = set_up.batch_objective and f"it stays whole for {set_up.batch_objective}"
            why = self._plan().reasons.get("passes") or whole or "the run has no activation budget"
            what = f"A batch of {len(examples)} doesn't fit in memory, and can't be split: {why}"
            remedies.insert(0, "lower the batch size")
        else:
            what = f"{name(examples)} doesn't fit in memory alone, with {examples.tokens:,} tokens"
            remedies.insert(1, "leave the row out")
        return f"{what}. You can {', '.join(remedies[:-1])} or {remedies[-1]}."

    def _plan_for(self, left: float) -> None:
        self._free = max(self.parallel.usable_bytes(left), _HEAD_BYTES)
        self.resize()

    def _new_casts(self) -> list[WeightCasts]:
        """Only where nothing but the passes runs between a step's start and its end, and the layer kernels do."""
        plan, set_up = self._plan(), self._set_up
        with self._policy.run.autocast():
            casts_at_all = autocast_dtype(set_up.device) is not None and set_up.takes_steps and set_up.weights_stay
        if not (casts_at_all and plan.passes and plan.packing) or plan.compile or self._has_run_out:
            return []
        if any(each.set_up.module_hooks or has_users_forward(each.anatomy.model) for each in self._scorers):
            return []
        anatomies = {each.anatomy.model: each.anatomy for each in self._scorers}
        casts = (WeightCasts(each, self._watched) for each in anatomies.values())
        return [each for each in casts if each.size]

    def _use(self, casts: list[WeightCasts]) -> None:
        """A graph holds the addresses of what it multiplies."""
        if casts != self._casts:
            self._casts, by_model = casts, {each.model: each for each in casts}
            for scorer in self._scorers:
                scorer.replayer.graphs = None
                scorer.casts = by_model.get(scorer.anatomy.model)

    def _left(self, parallel: Single, has_optimizer_state: bool) -> float:
        """On the fullest of the model's devices. What is offloaded takes none of it."""
        policy, set_up = self._policy, self._set_up
        pending = Pending(policy.replayer.gradients is None, not has_optimizer_state, set_up.accumulates)
        sizes = parallel.pending_bytes(policy.anatomy.model, pending) if set_up.takes_steps else {}
        left = [free_bytes(device) - size for device, size in sizes.items() if device.type == set_up.device.type]
        # The head's graphs keep a workspace to themselves.
        return min(left or [free_bytes(set_up.device)]) - (1 + policy.plan.cuda_graphs) * _HEAD_BYTES

    def _lower_ceiling(self, budget: Budget, tokens: int, splittable: bool, differentiable: bool) -> bool:
        policy, before = self._policy, self._ceiling
        packed, held = policy.plan.packing, policy.replayer.sizes
        options = policy.memory_options(tokens, packed)
        for scorer in self._scorers:
            scorer.replayer.drop()
        largest = max([tokens, *held])
        self._ceiling = min(budget.limit, budget.footprint.peak(largest, policy.memory_options(largest, packed)))
        while self._ceiling > 1:
            self._ceiling *= _LOWERING
            self.resize()
            splits = splittable and self.pass_sizes(differentiable).capacity < tokens
            keeps_less = differentiable and not splittable and policy.memory_options(tokens, packed) != options
            if held or splits or keeps_less:
                return True
        self._ceiling = before
        self.resize()
        return False
