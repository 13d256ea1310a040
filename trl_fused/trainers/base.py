"""Hands transformers' loop over to the engine. A trainer adds how its batches are read, and its objective."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from trl_fused.batch import Examples
from trl_fused.compat.patching import replaced, without_gradients
from trl_fused.engine.step import Step
from trl_fused.model.adapters import refuse_recomputing
from trl_fused.trainers.batches import Batch, BatchCollator, mark_repeats
from trl_fused.trainers.clipping import ClipsInUpdate
from trl_fused.trainers.metrics import RunningMeans
from trl_fused.trainers.micro_steps import MicroSteps, share_of_step
from trl_fused.trainers.objective import LOSS_PARTS, ObjectiveTrainer
from trl_fused.trainers.overrides import is_overridden, takes_extras

_RETURN_THE_LOSS = ("compute_loss", "_compute_loss", "get_batch_loss_metrics", "prediction_step")
_EVALUATED_TOGETHER = 128  # examples


class FusedTrainer(ClipsInUpdate, ObjectiveTrainer):
    """Stands before TRL's trainer among a class's bases."""

    tokens_this_run = 0  # that this process has trained on in the latest call of `train`, without padding
    _epoch: object = None  # the iterator of its batches
    _unevaluated: list[tuple[nn.Module, Examples]] | None = None  # within an evaluation loop, from its first batch on
    _evaluating = False
    _signature_columns: Any
    _flos_per_token: float | None = None

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """In passes, the step's last micro-step does all of its work. Otherwise each runs its own batch."""
        as_in_trl, steps = partial(super().training_step, model), self._micro_steps
        if steps is None:
            return as_in_trl(inputs, *args, **kwargs)
        steps.step, steps.taken = steps.step or self._begin_step(model), steps.taken + 1
        if not self._models.in_passes:
            examples = inputs.examples if isinstance(inputs, Batch) else None
            copied = examples is not None and self._models.set_up.override and self._models.policy.plan.fused_head
            loss = steps.step.run_batch(
                examples,
                lambda: as_in_trl(inputs.fresh() if copied else inputs, *args, **kwargs),
                steps.taken == len(steps.batches),
            )
        elif steps.taken < len(steps.batches):
            loss = torch.zeros((), device=self.args.device)
        else:
            loss = self._train_in_passes(model, steps.step, steps)
        return self._nan_filter.apply(self, loss)

    def _train_in_passes(self, model: nn.Module, step: Step, steps: MicroSteps) -> Tensor:
        # Switching the mode takes the host milliseconds, and only an evaluation or a callback has switched it back.
        if not all(each.training for each in (model, *self._models.policy.anatomy.modules)):
            model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        # The loop adds up what its micro-steps return, and only this one returns anything.
        size = [each * len(steps.batches) for each in steps.size]
        offloading = getattr(self, "maybe_activation_offload_context", nullcontext())
        with offloading, self.compute_loss_context_manager(), step.running():
            batches = step.dealt(self._with_batch_terms(model, steps.batches))
            loss = step.forward_backward(
                batches, self._wanted(), lambda scored: self._loss(self._of_pass(scored), size)
            )
        self._means["train"].end_entry()
        return loss

    def _begin_step(self, model: nn.Module) -> Step:
        self._prepare(model)
        means, has_state = self._means["train"], bool(getattr(self.optimizer, "state", None))
        step = Step(self._passes(), model, has_state, partial(means.go_back, means.mark()))
        self._announce()
        return step

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        self._micro_steps = None
        if epoch_iterator is not self._epoch:
            self._begin_loop(self.model_wrapped, begins_run=self._epoch is None)
            self._epoch = epoch_iterator
        marked = map(partial(mark_repeats, self.accelerator), epoch_iterator)
        batches, items = super().get_batch_samples(marked, *args, **kwargs)
        if examples := list(map(self._examples, batches)):
            self.tokens_this_run += sum(each.tokens for each in examples)
            self._micro_steps = MicroSteps(examples, share_of_step(self.accelerator, examples), items)
        return batches, items

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._models.set_up.checkpointing:
            refuse_recomputing(self.model)
        self.tokens_this_run = 0
        if self._models.in_passes:
            self._models.run.parallel.before_wrapping()
        try:
            with self._loop():
                return super().train(*args, **kwargs)
        finally:
            self._micro_steps = self._epoch = self._flos_per_token = None
            self._nan_filter.on_substep_end(self.args)
            self._models.end_run()

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if self._unevaluated is None and self._evaluating:
            self._begin_loop(model)
            self._announce()
            self._unevaluated = []
        inputs = mark_repeats(self.accelerator, inputs)
        if self._unevaluated is None or not (prediction_loss_only and self._models.in_passes):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        self._unevaluated.append((model, self._examples(inputs)))
        if len(self._unevaluated) >= math.ceil(_EVALUATED_TOGETHER / self.args.eval_batch_size):
            self._evaluate_in_passes()
        return None, None, None  # The loss comes from the means.

    @without_gradients()
    def _evaluate_in_passes(self) -> None:
        waiting, self._unevaluated = self._unevaluated, []
        if not waiting:
            return
        model, means, passes = waiting[0][0], self._means["eval"], self._passes()
        with self.compute_loss_context_manager():
            passes.run(
                self._with_batch_terms(model, [examples for _, examples in waiting]),
                lambda examples, last: self._loss(self._of_pass(passes.score(model, examples, self._wanted())), (1, 1)),
                start_again=partial(means.go_back, means.mark()),
                whole_batches=self._models.set_up.batch_objective is not None,
            )
        means.end_entry()

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._means["eval"] = RunningMeans(self.accelerator)
        with self._loop(), replaced(self, "_unevaluated", None), replaced(self, "_evaluating", True):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
            self._evaluate_in_passes()
        metrics = self._pop_metrics("eval")
        parts = [metrics.pop(name) for name in LOSS_PARTS if name in metrics]
        self._lists.show("eval", self._as_listed("eval", metrics))
        # A subclass that adds to the whole loss keeps the loop's mean over the batches.
        if parts and not (self._takes_logits() or any(is_overridden(self, name) for name in _RETURN_THE_LOSS)):
            output.metrics[f"{metric_key_prefix}_loss"] = sum(parts)
        # TRL logs the metrics of every evaluation set as eval_*, where the sets overwrite each other.
        for prefix in {metric_key_prefix, "eval" if metric_key_prefix.startswith("eval") else metric_key_prefix}:
            output.metrics.update({f"{prefix}_{name}": value for name, value in metrics.items()})
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # Only the loop's own logs, which every process makes.
        if "learning_rate" in logs and "loss" in logs or "train_runtime" in logs:
            logs.update(self._pop_metrics("train"))
        with self._lists.only_the_users():
            super().log(logs, *args, **kwargs)

    def floating_point_ops(self, inputs: Any) -> Any:
        """The parent counts the parameters again for every micro-batch."""
        name = getattr(self.model, "main_input_name", "input_ids")
        if self._micro_steps is None or name not in inputs:
            return super().floating_point_ops(inputs)
        if self._flos_per_token is None:
            self._flos_per_token = super().floating_point_ops({name: torch.empty(1)})
        return self._flos_per_token * inputs[name].numel()

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            super()._set_signature_columns_if_needed()
            self._signature_columns = [
                *(self._signature_columns or ()),
                *(f"{name}_turns" for name in ("chosen", "rejected", "completion", "KL_completion")),
                *self._rows.own_columns,
            ]

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        self.data_collator = self._rows.collator(self.data_collator)
        collator, removes = (
            BatchCollator(self.data_collator, self._reader.batch_reader()),
            self.args.remove_unused_columns,
        )
        if takes_extras(getattr(self, self._objective_method)):
            self._set_signature_columns_if_needed()
            collator, removes = replace(collator, trls_columns=self._signature_columns, hides_others=removes), False
        with replaced(self, "data_collator", collator), replaced(self.args, "remove_unused_columns", removes):
            return super()._get_dataloader(*args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        # The loader has moved a Batch already, and under DeepSpeed the parent would round its reference log-probs.
        return inputs if isinstance(inputs, Batch) else super()._prepare_inputs(inputs)
