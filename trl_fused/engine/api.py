"""The engine: the one way from examples to log-probs and to gradients."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trl_fused.batch import Examples
from trl_fused.batch.reading import Example, in_batches, read_examples
from trl_fused.compat.devices import autocast_dtype
from trl_fused.compat.patching import without_gradients
from trl_fused.engine.known_checks import verify_once
from trl_fused.engine.models import PlannedModels
from trl_fused.engine.parallel.choose import strategy_of_model
from trl_fused.engine.passes import Passes, PassScores, Wanted
from trl_fused.engine.run import Run, Sample, measure_workload
from trl_fused.engine.step import Step
from trl_fused.model.anatomy import Anatomy
from trl_fused.plan.facts import SetUp, Workload
from trl_fused.plan.plan import Plan
from trl_fused.plan.request import read_request
from trl_fused.plan.rules import rope_switch
from trl_fused.runtime.heads.tap import zero_from

LossFunction = Callable[[int, list[Tensor]], Tensor]

_ASSUMED_STEPS = 50  # enough for graphs of every size, and too few for compiling
_SEQUENCES_IN_A_BATCH = 8  # a pass takes any examples of any batches; a model without passes gets these batches


class Engine:
    """Scores sequences with a model, and takes the gradient of any loss on their tokens' log-probs.

    An example is a list of the sequences of one loss term, each a dict of `input_ids` and `loss_mask`, without padding.
    For a reward model they have only `input_ids`, and each gets its one reward in the place of log-probs.
    The model runs in its present mode, on its own device and under the caller's autocast.

    Args:
        model: A transformers causal language model or reward model, with or without a PEFT adapter, DDP or FSDP2.
        use_fused_loss, fused_*: As in the trainers' configs.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        use_fused_loss: bool = True,
        fused_packing: bool | str = "auto",
        fused_cuda_graphs: bool | str = "auto",
        fused_compile: bool | str = "auto",
        fused_workspace_mib: float | str = "auto",
        fused_activation_mib: float | str = "auto",
    ) -> None:
        self._model = model
        self._request = read_request(
            use_fused_loss,
            fused_packing=fused_packing,
            fused_cuda_graphs=fused_cuda_graphs,
            fused_compile=fused_compile,
            fused_workspace_mib=fused_workspace_mib,
            fused_activation_mib=fused_activation_mib,
        )
        # A loop may score in evaluation mode and train in training mode, and each use keeps its plan and its graphs.
        self._plans: dict[object, PlannedModels] = {}
        self._latest: PlannedModels | None = None

    @property
    def plan(self) -> Plan:
        """What the latest call ran under. Before the first, the model is checked for `forward_backward`."""
        if self._latest is not None:
            return self._latest.plan
        # By a twin, as one process alone may ask.
        twin, trainable = copy(self), any(each.requires_grad for each in self._model.parameters())
        twin._model, twin._plans = self._alone(), {}
        return twin._plan_own([], takes_steps=trainable, differentiable=trainable).plan

    @without_gradients()
    def score(self, examples: Sequence[Example]) -> list[list[Tensor]]:
        """For each sequence of each example, the float32 log-probs of the tokens under its mask, without gradients."""
        batches = self._read(examples)
        passes = Passes(self._plan_own(batches, takes_steps=False, differentiable=False), partial(_name, batches))

        def work(examples: Examples, last: bool) -> list[tuple[int, list[Tensor]]]:
            return _by_example(batches, passes.score(self._alone(), examples, Wanted()))

        found = dict(each for part in passes.run(batches, work) for each in part)
        return [found[index] for index in range(len(found))]

    @torch.enable_grad()
    def forward_backward(self, examples: Sequence[Example], loss_fn: LossFunction) -> Tensor:
        """Adds the gradient of the sum of the examples' losses to `.grad`, and returns those losses, [examples].

        `loss_fn(index, logps)` gives the scalar loss of `examples[index]`, whose log-probs are as `score` gives them.
        It is called in any order, and again if memory runs out. After an error, `.grad` is as it was.
        """
        batches = self._read(examples)
        models = self._plan_own(batches, takes_steps=True, differentiable=True)
        losses: dict[int, Tensor] = {}

        def loss_of(scores: PassScores) -> Tensor:
            # The other processes wait for this backward pass, even if no loss depends on it.
            terms = [zero_from(scores.policy.tokens.logps)]
            for index, logps in _by_example(batches, scores):
                terms.append(_scalar(loss_fn(index, logps), index).to(terms[0]))
                losses[index] = terms[-1].detach()
            return torch.stack(terms).sum()

        step = Step(Passes(models, partial(_name, batches)), self._model, has_optimizer_state=False)
        with step.running():
            total = step.forward_backward(batches, Wanted(), loss_of)
        # The caller's autocast would go on using its casts of the weights after they are updated.
        torch.clear_autocast_cache()
        return torch.stack([total, *(losses[index] for index in range(len(losses)))])[1:]

    def one_pass(self, examples: Examples, wanted: Wanted) -> PassScores:
        """Not public. All of the examples at once, in the present gradient mode."""
        anatomy = Anatomy(self._model)
        examples.sequences.check_ids(anatomy.input_size, anatomy.output_size)
        models = self._plan_own([examples], takes_steps=False, differentiable=torch.is_grad_enabled())
        return Passes(models, partial(_name, [examples])).score(self._model, examples, wanted)

    def prepare(self, run: Run, sample: Callable[[], Sample], use: object = None) -> PlannedModels:
        """Not public. The plan for this run, made anew if anything has changed. Every process must call this."""
        known = self._plans.get(use)
        if known is None or not known.still_serve(run):
            if known is not None:
                known.retire()
            known = self._plans[use] = PlannedModels(run, sample(), known)
        self._latest = known
        return known

    def _alone(self) -> nn.Module:
        """DDP's forward pass waits for the other processes, even without gradients."""
        return self._model.module if isinstance(self._model, DistributedDataParallel) else self._model

    def _read(self, examples: Sequence[Example]) -> list[Examples]:
        anatomy = Anatomy(self._model)
        pad = anatomy.reward_pad
        read = read_examples(examples, anatomy.input_size, anatomy.output_size, masked=pad is None)
        batches = in_batches(read, _SEQUENCES_IN_A_BATCH)
        return [each if pad is None else replace(each, sequences=each.sequences.for_rewards(pad)) for each in batches]

    def _plan_own(self, batches: Sequence[Examples], takes_steps: bool, differentiable: bool) -> PlannedModels:
        """For a caller's own loop, of which only the model and these examples are known."""
        model, request = self._model, self._request
        device, config = next(model.parameters()).device, Anatomy(model).model.config
        if config.is_encoder_decoder:
            raise ValueError("The engine takes causal language models, and this is an encoder-decoder.")
        precision = autocast_dtype(device)
        use = (model.training, precision, takes_steps, differentiable)
        parallel = strategy_of_model(model, takes_steps)
        if takes_steps and not any(each.requires_grad for each in model.parameters()):
            raise ValueError("No parameter of the model requires a gradient.")
        # Only whether a sequence is beyond the switch matters to the plan.
        switch, width = (
            rope_switch(config.get_text_config()),
            max((max(each.sequences.lengths) for each in batches), default=0),
        )
        set_up = SetUp(device, takes_steps=takes_steps, max_width=None if switch is None or width > switch else switch)
        workload = measure_workload(batches, _ASSUMED_STEPS, len(batches), parallel) if takes_steps else Workload()
        if not takes_steps:
            request = replace(request, cuda_graphs=None, compile=None)
        run = Run(model, request, set_up, parallel, differentiable=differentiable)
        models = self.prepare(run, lambda: Sample(workload, next(iter(batches), None)), use)
        if _outgrows(workload, models.policy.workload):
            models.begin_run(workload)
        verify_once(models, model, precision)
        return models


def _outgrows(now: Workload, planned: Workload) -> bool:
    return now.step_tokens > 2 * planned.step_tokens or now.longest_example > 1.5 * planned.longest_example


def _indices(batches: Sequence[Examples], examples: Examples) -> list[int]:
    """The user's index of each real example of a pass."""
    starts = [0, *accumulate(map(len, batches))]
    return [starts[batch] + index for batch, index in examples.picks[: examples.real]]


def _by_example(batches: Sequence[Examples], scores: PassScores) -> list[tuple[int, list[Tensor]]]:
    examples, parts = scores.layout.examples, scores.layout.sequences.scored_parts(scores.policy.tokens.logps)
    indexed = zip(_indices(batches, examples), examples.members, strict=False)
    return [(index, [parts[each] for each in members]) for index, members in indexed]


def _name(batches: Sequence[Examples], examples: Examples) -> str:
    return f"Example {next(iter(_indices(batches, examples)), 0)}"


def _scalar(loss: Any, index: int) -> Tensor:
    if not (torch.is_tensor(loss) and loss.ndim == 0):
        found = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
        raise ValueError(f"Example {index}: loss_fn returned {found}. It must return a scalar tensor, such as a sum.")
    return loss
