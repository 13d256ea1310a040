"""The gradients of one optimizer step: in passes of the engine's choosing, or batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from trl_fused.batch import Examples
from trl_fused.compat.devices import free_bytes, random_state, set_random_state
from trl_fused.engine.gradient_sums import GradientSums
from trl_fused.engine.passes import Passes, PassScores, Wanted


class Step:
    """`model` is the policy as the loop calls it. If memory runs out, `undo` takes back what the loss has noted."""

    def __init__(
        self,
        passes: Passes,
        model: nn.Module,
        has_optimizer_state: bool,
        undo: Callable[[], None] = lambda: None,
    ) -> None:
        models = passes.models
        self._passes, self._models, self._model, self._undo = passes, models, model, undo
        self._device, self._accumulates = models.set_up.device, models.set_up.accumulates
        self._random_state: list[Tensor] = []
        self._gradients: dict[Tensor, Tensor] = {}  # from before the step
        self._done: list[Callable[[], Tensor]] = []
        # Sharded weights can be measured only within their engine, which expects a backward pass.
        models.measure(model, self._backward_of_a_trial)
        self._parallel = models.memory.parallel
        summed = self._parallel.weights_stay and models.set_up.exact_sums
        self._sums = GradientSums(models.trained if summed else list, self._reserved)
        # Only after the first step is it known what the optimizer takes.
        if models.steps < 2 and models.memory.sizing.budget is not None:
            models.memory.fit(has_optimizer_state or models.steps > 0)
        models.steps += 1

    @contextmanager
    def running(self) -> Iterator[None]:
        """Encloses `forward_backward`, and any passes without gradients that it needs first."""
        with self._parallel.reducing_once(self._model):
            self._note_the_start()
            with self._models.training(self._parallel):
                try:
                    yield
                except Exception:
                    self._restore_gradients()
                    raise
        if self._parallel.moves_gradients:
            self._models.policy.replayer.follow_gradients()

    def dealt(self, batches: Sequence[Examples]) -> Sequence[Examples]:
        """For a loss that any process can compute. Batches that must stay whole stay where they are, as do images."""
        if self._models.set_up.batch_objective is not None or self._models.set_up.images:
            return batches
        return self._parallel.dealt(batches, self._models.memory.pass_sizes(differentiable=True))

    def forward_backward(
        self, batches: Sequence[Examples], wanted: Wanted, loss_of: Callable[[PassScores], Tensor]
    ) -> Tensor:
        """Adds the gradient of each pass's loss to `.grad`, and returns the sum of the losses."""

        def agree(passes: list[Examples]) -> None:
            nonlocal wanted
            models = self._models
            models.policy.agree_on_recomputing(max(map(models.memory.tokens_of, passes)), for_the_step=True)
            if models.reference is not None and wanted.reference is not None:
                wanted = wanted._replace(recalls=models.reference.recalls(passes, wanted.reference))

        def work(examples: Examples, last: bool) -> Tensor:
            self._sums.before_pass(last)
            self._parallel.before_pass(self._model, last, self._accumulates)
            loss = loss_of(self._passes.score(self._model, examples, wanted))
            self._parallel.backward(loss, last)
            return loss.detach()

        whole_batches = self._models.set_up.batch_objective is not None
        losses = self._passes.run(batches, work, self._start_again, whole_batches, agree)
        self._sums.finish()
        return torch.stack(losses).sum()

    def run_batch(self, examples: Examples | None, train: Callable[[], Tensor], last: bool) -> Tensor:
        """`train` runs the forward and the backward pass of one batch as it was loaded."""

        def work() -> Tensor:
            self._sums.before_pass(last)
            with self._models.training(self._parallel):
                return train()

        def start_again() -> None:
            self._start_again()
            pending[:0], self._done = self._done, []

        def attempt() -> Tensor:
            while pending:
                loss = pending[0]()
                self._done.append(pending.pop(0))
            return loss

        pending: list[Callable[[], Tensor]] = [work]
        plan = self._models.policy.plan
        # A batch's loss may speak to other processes, which don't go back with this one. A subclass's training_step
        # may add gradients of its own.
        alone = self._parallel.is_alone and self._models.set_up.override != "training_step"
        if examples is None or not (alone and plan.fused_head):
            with self._parallel.reducing_once(self._model) if plan.cuda_graphs else nullcontext():
                return work()
        if not self._done:
            self._note_the_start()
        return self._passes.run_whole(examples, attempt, start_again)

    def _backward_of_a_trial(self, loss: Tensor) -> None:
        """Is reduced at once, so that it leaves no whole gradients."""
        parallel = self._models.run.parallel
        parallel.before_pass(self._model, True, self._accumulates)
        parallel.backward(loss, last=False)

    def _reserved(self) -> float:
        """Without a budget, a pass may need whatever the earlier ones did."""
        if (budget := self._models.memory.sizing.budget) is not None:
            return budget.target
        memory = torch.cuda.memory_stats(self._device) if self._device.type == "cuda" else {}
        return memory.get("allocated_bytes.all.peak", 0) - memory.get("allocated_bytes.all.current", 0)

    def _note_the_start(self) -> None:
        self._random_state = random_state(self._device)
        trained = self._models.trained() if self._parallel.weights_stay else ()
        if grads := {each: each.grad for each in trained if each.grad is not None}:
            # Passes add in place, so going back takes a copy.
            fits = 4 * sum(grad.nbytes for grad in grads.values()) < free_bytes(self._device)
            self._gradients = {
                each: grad.clone() if fits else grad.to("cpu", copy=True) for each, grad in grads.items()
            }

    def _restore_gradients(self) -> None:
        for parameter in self._models.trained() if self._parallel.weights_stay else ():
            before, parameter.grad = self._gradients.get(parameter), None
            parameter.grad = None if before is None else before.to(parameter.device, copy=True)

    def _start_again(self) -> None:
        self._sums.forget()
        self._restore_gradients()
        set_random_state(self._device, self._random_state)
        self._undo()
