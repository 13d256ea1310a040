"""The one seam between fused and unfused: score these sequences with this model."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from trl_fused.batch import PackedLayout, PackedRow, ScoringInputs, Sequences
from trl_fused.compat.patching import without_gradients
from trl_fused.kernels.head import Detail, TokenScores
from trl_fused.kernels.head.workspace import MIB, default_workspace
from trl_fused.model.anatomy import Anatomy
from trl_fused.plan.hazards import packing_hazard
from trl_fused.plan.plan import LABELS, Plan, switch_off
from trl_fused.plan.planner import Request, Run, is_launch_bound, make_plan
from trl_fused.runtime.check import Agree, Findings, verify
from trl_fused.runtime.compiler import LayerCompiler
from trl_fused.runtime.graphs import DecoderGraphs
from trl_fused.runtime.head_tap import Projection, tapped_head
from trl_fused.runtime.packed import run_packed
from trl_fused.runtime.padded import FusedHead, predicting_rows, run_padded, score_output

Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Scored:
    groups: list[TokenScores]  # [B, T] each, and 0 at the tokens that aren't scored
    router_logits: tuple[Tensor, ...] | None = None  # these three only on request
    router_weights: Tensor | None = None  # how often each of the router's tokens counts
    aux_loss: Tensor | None = None  # the model's own


class Scorer:
    """Scores with one model, in one role.

    Args:
        model: Wrapped or not. Calls take it again, as the training loop wraps it later.
        trains: Whether the model will run in training mode, whatever its mode is now.
        autocast: Encloses every pass.
        role: Encloses the model's forward pass; a PEFT reference switches adapters here.
        agree: Makes all processes take the same plan.
    """

    def __init__(
        self,
        model: nn.Module,
        request: Request,
        run: Run,
        *,
        trains: bool = False,
        autocast: Context = nullcontext,
        role: Context = nullcontext,
        agree: Agree = lambda objection: objection,
    ) -> None:
        self.anatomy, self.request, self.run = Anatomy(model), request, run
        self._trains, self._autocast, self._role, self._agree = trains, autocast, role, agree
        self._compiler: LayerCompiler | None = None
        self.graphs: DecoderGraphs | None = None
        self._in_micro_step = False
        self.findings = self._known_beforehand()
        plan = make_plan(request, run, self.anatomy, self.findings)
        self.plan: Plan = replace(plan, verified=not plan.fused_head)

    def verify(self, model: nn.Module) -> None:
        """Settles the plan."""
        if self.plan.verified:
            return
        self.anatomy = Anatomy(model)
        with self._autocast(), self._role():
            findings = verify(
                model,
                self.anatomy,
                self.run.device,
                sharded=self.run.sharded,
                packing_objection=self.plan.reasons.get("packing"),
                training=self._trains or self.anatomy.model.training,
                agree=self._agree,
            )
        self.adopt(findings)
        if not self.plan.fused_head:
            name = type(self.anatomy.model).__name__
            warnings.warn(f"{name} runs unfused, with full logits: {findings.head_objection}.", stacklevel=2)

    def adopt(self, findings: Findings) -> None:
        """Settles the plan from the findings on an identical model."""
        self.findings, self.plan = findings, make_plan(self.request, self.run, self.anatomy, findings)

    @contextmanager
    def micro_step(self) -> Iterator[None]:
        """Encloses one forward and backward pass of training. Only here are layers compiled and graphs replayed."""
        if self.plan.compile and self._compiler is None:
            self._compiler = LayerCompiler(partial(self._fall_back, "compile"))
        if self.plan.cuda_graphs and self.graphs is None:
            self.graphs = DecoderGraphs(self.anatomy.model, partial(self._fall_back, "cuda_graphs"))
        self._in_micro_step = True
        try:
            with nullcontext() if self.graphs is None else self.graphs.micro_step():
                yield
        finally:
            self._in_micro_step = False

    def score(
        self, model: nn.Module, inputs: ScoringInputs, detail: Detail = Detail.LOGPS, router_logits: bool = False
    ) -> Scored:
        """`detail` and `router_logits` concern the first group."""
        self.verify(model)
        layout = inputs.packed().layout if self.plan.packing else None
        with self._autocast():
            if layout is not None:
                scores, output = self._score_packed(model, inputs.groups, layout, detail, router_logits)
            else:
                with self._role():
                    with without_gradients():
                        others = [self._score_padded(model, group, Detail.LOGPS)[0] for group in inputs.groups[1:]]
                    first, output = self._score_padded(model, inputs.groups[0], detail, router_logits)
                scores = [first, *others]
        groups = [each.map(group.spread) for each, group in zip(scores, inputs.groups, strict=True)]
        if not router_logits:
            return Scored(groups)
        weights = inputs.groups[0].attention_mask if layout is None else layout.row.counts
        return Scored(groups, getattr(output, "router_logits", None), weights, getattr(output, "aux_loss", None))

    def _score_padded(
        self, model: nn.Module, sequences: Sequences, detail: Detail, router_logits: bool = False
    ) -> tuple[TokenScores, Any]:
        if not self.plan.fused_head:
            output = run_padded(model, sequences, router_logits)
            return score_output(output, sequences, detail), output
        head = self._head()
        scores, output = head.during(
            lambda: run_padded(model, sequences, router_logits),
            lambda projection, hidden: [head.score(projection, predicting_rows(hidden, sequences), sequences, detail)],
        )
        return scores[0], output

    def _score_packed(
        self, model: nn.Module, groups: list[Sequences], layout: PackedLayout, detail: Detail, router_logits: bool
    ) -> tuple[list[TokenScores], Any]:
        graphs = self.graphs if self._in_micro_step and not router_logits else None
        if not (self.request.cuda_graphs or is_launch_bound(self.anatomy, layout.row.input_ids.shape[1])):
            graphs = None
        # With graphs, every gradient has a lasting buffer and no hooks.
        head = self._head(adds_to_grad=graphs is not None)

        def forward(row: PackedRow = layout.row) -> Any:
            compiler = self._compiler if self._in_micro_step else None
            return run_packed(model, self.anatomy, row, compiler=compiler, router_logits=router_logits)

        def score(projection: Projection, hidden: Tensor) -> list[TokenScores]:
            return head.score_sources(projection, hidden.flatten(0, -2), groups, layout.sources, detail)

        def decoder(row: PackedRow) -> Tensor:
            states: list[Tensor] = []

            def keep(projection: Projection, hidden: Tensor) -> Tensor:
                self._projection = projection
                states.append(hidden)
                return hidden.new_zeros(*hidden.shape[:-1], 1)

            with self._role(), tapped_head(self.anatomy, keep):
                forward(row)
            return states.pop().squeeze(0)

        if graphs is not None:
            hidden = graphs.run(decoder, layout.row)
            return score(self._projection, hidden), None
        with self._role():
            return head.during(forward, score)

    def _head(self, adds_to_grad: bool = False) -> FusedHead:
        assert self.findings.recipe is not None
        workspace_mib = self.request.workspace_mib
        if workspace_mib is None and self.plan.cuda_graphs:
            # Graphs keep every gradient's buffer, in the memory that a trained head would otherwise find free.
            workspace_mib = default_workspace(0) / MIB
        return FusedHead(self.anatomy, self.findings.recipe, workspace_mib, adds_to_grad)

    def _known_beforehand(self) -> Findings:
        if not self.request.fused:
            return Findings(head_objection="use_fused_loss=False")
        return Findings(packing_objection=packing_hazard(self.anatomy, self.run.max_width))

    def _fall_back(self, feature: str, reason: str) -> None:
        warnings.warn(f"Training goes on without {LABELS[feature]}: {reason}", stacklevel=2)
        self.plan = switch_off(self.plan, feature, reason)
        if feature == "cuda_graphs":
            self.graphs = None
