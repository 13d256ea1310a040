"""The policy and its reference, with the plan that they run under."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trl_fused.batch import Examples, Layout, lay_out
from trl_fused.engine.memory import PassMemory
from trl_fused.engine.parallel.gathered import Gathered, WholeWeights
from trl_fused.engine.parallel.sharded import Sharded
from trl_fused.engine.parallel.single import Single
from trl_fused.engine.reference import Reference
from trl_fused.engine.run import Run, Sample
from trl_fused.engine.scorer import Scorer
from trl_fused.kernels.attention import long_backend_name
from trl_fused.model.fingerprint import Change, Key
from trl_fused.model.weights import following
from trl_fused.plan.facts import SetUp, Workload
from trl_fused.plan.memory import MIB
from trl_fused.plan.plan import Plan, switch_off
from trl_fused.plan.planner import make_plan

_LONG_EXAMPLE = 8192
_BACK_OFF = 4
_OF_THE_MEMORY: dict[str, Any] = dict(footprint=None, gathered=False, gathering_obstacle=None)  # among the findings


class PlannedModels:
    """All that the engine knows of them. When their fingerprint changes, another takes its place."""

    set_up: SetUp
    steps: int  # taken under this plan, in this run

    def __init__(self, run: Run, sample: Sample, before: "PlannedModels | None" = None) -> None:
        self.run, self._rows = run, sample.rows
        underway = before is not None and (before.steps > 0 or before.set_up.underway)
        # What made this plan necessary, and what the check had found until then.
        self._cause = None if before is None else (before._changed_settings(), before._found())
        self.set_up = replace(run.whole_set_up(run.model), underway=underway)
        # First, as it may add adapters to the policy.
        self.reference = Reference(run, self.set_up, sample.workload) if run.has_reference else None
        self.policy = Scorer(
            run.model, run, self.set_up, sample.workload, trains=run.trains, differentiable=run.differentiable
        )
        self.scorers = [self.policy] if self.reference is None else [self.policy, self.reference.scorer]
        if self.reference is not None and not self.reference.is_separate:
            self.reference.scorer.fingerprint = self.policy.fingerprint
        self.trained = following(
            self.policy.anatomy.model, lambda path, tensor: tensor.requires_grad and tensor.is_leaf
        )
        self.memory = PassMemory(
            self.scorers, self._shared_plan, None if self.reference is None else self.reference.watched
        )
        self.steps, self._first_captured_step, self._patience = 0, 1, 1
        if sample.rows is not None:
            self._check_ids(sample.rows)

    @property
    def plan(self) -> Plan:
        plan, sizing = self._shared_plan(), self.memory.sizing
        notes = list(sizing.notes)
        if (reference := self.reference) is not None and plan.fused_head and reference.scorer.plan.verified:
            why, own = reference.forgets_because, reference.scorer.plan
            notes.append("the reference runs " + ("once for each row" if why is None else f"on every batch ({why})"))
            if reference.is_separate and plan.verified and set(own.reasons) != set(self.policy.plan.reasons):
                plan = replace(plan, reference=own)
        if (found := self.policy.checked.findings).gathering_obstacle:
            notes.append(f"each pass gathers the weights, as {found.gathering_obstacle}")
        notes += ["the weights are gathered once a step, and the gradients reduced once"] * found.gathered
        if size := self.memory.cast_bytes:
            notes.append(f"float32 weights are cast once a step, into {size / MIB:,.0f} MiB")
        if plan.packing and self.policy.workload.longest_example > _LONG_EXAMPLE:
            notes += [f"long attention by {name}" for name in filter(None, [long_backend_name(self.set_up.device)])]
        mib = None if sizing.budget is None else sizing.budget.target / MIB
        return replace(
            plan, pass_tokens=sizing.capacity if plan.passes else None, activation_mib=mib, notes=tuple(notes)
        )

    @property
    def in_passes(self) -> bool:
        return all(scorer.plan.passes for scorer in self.scorers)

    def still_serve(self, run: Run) -> bool:
        """Whether the plan holds for the models as they are now. Drops what doesn't. Every process must call this."""
        fingerprints = dict.fromkeys(scorer.fingerprint for scorer in self.scorers)
        change = max(each.change() for each in fingerprints) if run == self.run else Change.STRUCTURE
        if change == Change.STRUCTURE and run == self.run and self._stop_checking_for_what_keeps_changing():
            change = max(each.change() for each in fingerprints)
        if change and replace(run.whole_set_up(run.model), underway=self.set_up.underway) != self.set_up:
            change = Change.STRUCTURE
        change = max(run.parallel.gather(change))
        if change >= Change.VALUES:
            self.drop_graphs()
        if change == Change.STRUCTURE:
            return False
        if change == Change.VALUES:
            # A scale that follows a schedule must not cost a capture every few steps.
            self._first_captured_step, self._patience = self.steps + self._patience, _BACK_OFF * self._patience
        for each in fingerprints if change else ():
            each.update()
        if self.reference is not None:
            forgets = change == Change.VALUES and not self.reference.is_base
            self.reference.remembered.forget() if forgets else self.reference.remembered.doubt()
        return True

    def begin_run(self, workload: Workload) -> None:
        """The same models, for a run of another length or on other rows."""
        self.steps, self._first_captured_step, self._patience = 0, 1, 1
        self.run.parallel.begin_run()
        for scorer in self.scorers:
            if scorer.workload != workload:
                scorer.workload = workload
                scorer.plan = replace(make_plan(scorer.facts), verified=scorer.plan.verified)
        self.memory.resize()

    def end_run(self) -> None:
        self.steps = 0
        self.drop_graphs()
        self.memory.end_run()

    def retire(self) -> None:
        """Its cycles last until garbage is collected, and the weights in them would count against the next plan."""
        self.memory.end_run()
        for scorer in self.scorers:
            scorer.fingerprint.let_go()

    def verify(self, model: nn.Module, reference_is_copy: bool = False) -> None:
        """Checks whatever hasn't been checked. `model` is the policy as the loop calls it, within any wrapper."""
        # Not DDP's wrapper, whose forward pass other processes would have to join.
        model = self.policy.anatomy.model if self.set_up.weights_stay else model
        self.policy.verify(model, self._rows)
        if (reference := self.reference) is not None and not reference.scorer.plan.verified:
            alike = reference_is_copy or not reference.is_separate
            # A reference has less in it than its policy, so what is right for the policy is right for it.
            if alike and self.policy.plan.packing and not self.policy.checked.findings.noisy:
                reference.scorer.adopt(self.policy.checked)
            else:
                reference.scorer.verify(reference.model, self._rows)
        if self.set_up.weights_stay:
            self.measure(model)

    def measure(self, model: nn.Module, backward: Callable[[Tensor], None] | None = None) -> None:
        """Learns the policy's footprint, once. Without one, the user's settings alone say what is recomputed."""
        set_up, policy = self.set_up, self.policy
        if not (set_up.takes_steps and policy.plan.fused_head) or policy.checked.findings.footprint is not None:
            return
        if isinstance(self.run.parallel, Sharded):
            self.run.parallel.prepare(policy.anatomy)
        unknowable = set_up.offloading or set_up.gradient_hooks or set_up.static_graph or set_up.reentrant_routers
        if not (unknowable or set_up.images and not policy.plan.packing):
            policy.measure(model, backward)
        if isinstance(self.run.parallel, Sharded) and not policy.checked.findings.gathering_obstacle:
            self._gather_if_there_is_room(self.run.parallel)
        if policy.checked.findings.footprint is not None:
            self.memory.fit(has_optimizer_state=False)

    @contextmanager
    def training(self, parallel: Single) -> Iterator[None]:
        """Encloses training passes, which leave complete gradients behind."""
        first = max(self._first_captured_step, 1 + parallel.moves_gradients)
        sizes = self.memory.sizing.graph_sizes if self.steps > first else ()
        with ExitStack() as stack:
            for scorer in self.scorers:
                stack.enter_context(scorer.step(parallel, sizes, adds_to_grad=self.in_passes and parallel.weights_stay))
            yield

    def lay_out(self, examples: Examples) -> Layout:
        self._check_ids(examples)
        # Images are packed only where they were checked.
        checked = examples.sequences.images is None or self.set_up.images
        packed = checked and any(scorer.plan.packing for scorer in self.scorers)
        return lay_out(examples, self.set_up.device, packed, self.policy.graph_sizes)

    def drop_graphs(self) -> None:
        for scorer in self.scorers:
            scorer.replayer.drop()

    def _gather_if_there_is_room(self, sharded: Sharded) -> None:
        device, reference = self.set_up.device, self.reference
        models = list(dict.fromkeys(scorer.anatomy.model for scorer in self.scorers))
        obstacle: str | None = "the step has no passes or no activation budget"
        if self.in_passes and self.policy.checked.findings.footprint is not None:
            obstacle = next(filter(None, (sharded.obstacle(each, device) for each in models)), None)
        if not (obstacle := sharded.first(obstacle)):
            weights = [WholeWeights(each, sharded, device, trains=each is models[0]) for each in models]
            forget = (lambda: None) if reference is None else reference.remembered.forget
            gathered = Gathered(
                sharded.accelerator, sharded.group, sharded=sharded, weights=weights, on_frozen_change=forget
            )
            obstacle = sharded.first(not self.memory.has_room_for(gathered) and "whole ones would take too much memory")
            self.memory.parallel = sharded if obstacle else gathered
        for scorer in self.scorers:
            findings = replace(scorer.checked.findings, gathered=not obstacle, gathering_obstacle=obstacle)
            scorer.adopt(scorer.checked._replace(findings=findings))

    def _changed_settings(self) -> set[Key]:
        return set().union(*(scorer.fingerprint.changed_settings() for scorer in self.scorers))

    def _found(self) -> list[object]:
        return [(replace(each.checked.findings, **_OF_THE_MEMORY), each.checked.head) for each in self.scorers]

    def _stop_checking_for_what_keeps_changing(self) -> bool:
        """A callback may note the step on the model. Its last change made no difference to the check."""
        changed = self._changed_settings()
        if not changed or self._cause != (changed, self._found()):
            return False
        # A rate of dropout may have been too low to show.
        if any("drop" in name for _, name in changed) and not self.policy.checked.findings.noisy:
            return False
        for scorer in self.scorers:
            scorer.fingerprint.mere_values |= changed
        if self.policy.plan.fused_head:
            warnings.warn(
                f"The model's {', '.join(sorted({name for _, name in changed}))} keeps changing. Each change costs the "
                "CUDA graphs and the remembered log-probs, so keep what the model doesn't read somewhere else.",
                stacklevel=1,
            )
        return True

    def _check_ids(self, examples: Examples) -> None:
        for sequences in filter(None, (examples.sequences, examples.kl)):
            for scorer in self.scorers:
                sequences.check_ids(scorer.anatomy.input_size, scorer.anatomy.output_size)

    def _shared_plan(self) -> Plan:
        plan = self.policy.plan
        if self.reference is not None and plan.passes and not self.in_passes:
            return switch_off(plan, "passes", f"for the reference, {self.reference.scorer.plan.reasons['passes']}")
        return plan
