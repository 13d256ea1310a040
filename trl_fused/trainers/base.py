"""The step that all trainers share. A trainer adds which sequences it scores and which objective it applies."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Trainer

from trl_fused.batch import Sequences, join_prompts, to_device
from trl_fused.compat.patching import replaced
from trl_fused.kernels.head import Detail
from trl_fused.model.anatomy import Anatomy
from trl_fused.plan.plan import Plan
from trl_fused.plan.planner import Request, min_bucket
from trl_fused.runtime.forward import inputs_for, scorer_for, summarize
from trl_fused.runtime.scorer import Scored, Scorer
from trl_fused.step.metrics import Means, NanFilter
from trl_fused.step.step import Losses, Step
from trl_fused.trainers.batches import Batch, BatchCollator, InputBuilder, Reader
from trl_fused.trainers.config import read_request
from trl_fused.trainers.set_up import describe_run, first_objection

logger = logging.getLogger("trl_fused")

# Parts of the evaluation loss, which is put together from the means over the whole set.
_LOSS_PARTS = ("example_loss", "token_loss")


class FusedTrainer(Trainer):
    """Stands before TRL's trainer among a class's bases."""

    _read: ClassVar[Reader]
    _sides: ClassVar[int] = 2
    _policy: Scorer
    _reference: Scorer | None = None
    _step_size: Tensor | None = None
    _announced = False

    @property
    def plan(self) -> Plan:
        """What is switched on, and the reason for whatever is off."""
        plan, reference = self._policy.plan, (self._reference or self._policy).plan
        differs = reference.verified and plan.verified and set(reference.reasons) != set(plan.reasons)
        return replace(plan, reference=reference) if differs else plan

    def concatenated_forward(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Scores a batch from the trainer's collator, or one as `trl_fused.concatenated_forward` takes it.

        Returns what that function returns. For unpaired rows, "chosen" are the desirable ones.
        """
        unwrapped = Anatomy(model).model
        known = (scorer for scorer in self._scorers() if scorer.anatomy.model is unwrapped)
        request = Request(self._policy.request.fused, self._policy.request.packing and None)
        scorer = next(known, None) or scorer_for(model, request, self._policy.run.max_width)
        if "completion_input_ids" in batch:
            mode = getattr(self.args, "truncation_mode", "keep_start")
            inputs = inputs_for(scorer, join_prompts(batch, self._max_length(), mode))
        else:
            inputs = self._step(batch).inputs
        sequences, scores = inputs.groups[0], scorer.score(model, inputs, Detail.METRICS).groups[0]
        rows = torch.arange(len(sequences.lengths))
        chosen = (
            torch.as_tensor(batch["label"]).bool() if self._sides == 1 and "label" in batch else rows < len(rows) // 2
        )
        return summarize(self._sequence_logps(scores.logps, sequences), scores, sequences, chosen)

    def _losses(self, model: nn.Module, step: Step, means: Means) -> tuple[Losses, Scored]:
        """Scores the step's sequences, applies the objective and adds the metrics."""
        raise NotImplementedError

    def _sequence_logps(self, token_logps: Tensor, sequences: Sequences) -> Tensor:
        return token_logps.sum(1)

    def _router_loss(self, scored: Scored) -> Tensor | None:
        raise NotImplementedError

    def _router_weight(self) -> float:
        raise NotImplementedError

    def _max_length(self) -> int | None:
        return self.args.max_length

    def _start(self) -> None:
        """Makes the plan, once the model and the accelerator exist."""
        self._means = {mode: Means(self.accelerator) for mode in ("train", "eval")}
        self._nan_filter = NanFilter()
        self.callback_handler.callbacks.insert(0, self._nan_filter)
        request = read_request(self.args)
        run = describe_run(self, request, type(self)._read, self._max_length())
        self._policy = Scorer(
            self.model, request, run, trains=True, autocast=self.accelerator.autocast, agree=first_objection
        )
        if not run.sharded:
            self._policy.verify(self.model)

    def _announce(self) -> None:
        if not self._announced and self._policy.plan.verified:
            self._announced = True
            if self.accelerator.is_main_process:
                # At a level that shows without any logging set-up.
                logger.warning("trl_fused: %s", self.plan)

    def _scorers(self) -> list[Scorer]:
        return [self._policy] if self._reference is None else [self._policy, self._reference]

    def _input_builder(self, training: bool) -> InputBuilder:
        scorers = self._scorers()
        bucketed = training and any(scorer.plan.cuda_graphs for scorer in scorers)
        # Filler would undo the smaller batches that auto_find_batch_size tries.
        smallest = 0 if self.args.auto_find_batch_size else min_bucket(self._policy.run)
        return InputBuilder(
            type(self)._read,
            min(filter(None, (scorer.anatomy.input_size for scorer in scorers)), default=None),
            min(filter(None, (scorer.anatomy.output_size for scorer in scorers)), default=None),
            packed=any(scorer.plan.packing for scorer in scorers),
            min_bucket=smallest if bucketed else None,
        )

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        collator = BatchCollator(self.data_collator, self._input_builder(kwargs.get("is_training", False)))
        with replaced(self, "data_collator", collator):
            return super()._get_dataloader(*args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        # The loader has moved a Batch already, and under DeepSpeed the parent would round its reference log-probs.
        return inputs if isinstance(inputs, Batch) else super()._prepare_inputs(inputs)

    def _step(self, batch: Mapping[str, Any]) -> Step:
        inputs = batch.current_inputs() if isinstance(batch, Batch) else None
        if inputs is None:
            inputs = to_device(self._input_builder(self.model.training)(batch), self.args.device)
        examples = len(inputs.groups[0].lengths) // self._sides
        real = getattr(batch, "real_examples", None)
        return Step(batch, inputs, self._sides, examples if real is None else real)

    def _mark_repeats(self, batch: Any) -> Any:
        """Call while the loader is at this batch."""
        state = self.accelerator.gradient_state
        if isinstance(batch, Batch) and self.args.world_size > 1 and state.end_of_dataloader and state.remainder > 0:
            size = self._step(batch).examples
            if self.accelerator.even_batches:
                batch.real_examples = min(size, max(0, state.remainder - size * self.args.process_index))
        return batch

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(map(self._mark_repeats, epoch_iterator), *args, **kwargs)
        if batches:
            steps = [self._step(batch) for batch in batches]
            size = torch.tensor([(step.examples, step.chosen_tokens) for step in steps]).sum(0).float()
            size = self.accelerator.reduce(to_device(size, self.args.device), "sum").clamp(min=1)
            # The loop averages over micro-steps and DDP over processes, so each gets that share of the step's size.
            self._step_size = size / (len(batches) * self.args.world_size)
        return batches, items

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with ExitStack() as stack:
            for scorer in self._scorers():
                stack.enter_context(scorer.micro_step())
            loss = super().training_step(*args, **kwargs)
        return self._nan_filter.apply(self, loss) if self._step_size is not None else loss

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(model, self._mark_repeats(inputs), *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._step_size = None
            self._nan_filter.on_substep_end(self.args)
            for scorer in self._scorers():
                scorer.graphs = None

    def _loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        training, step = self.model.training, self._step(batch)
        means = self._means["train" if training else "eval"]
        losses, scored = self._losses(model, step, means)
        self._announce()
        own_size = (max(1, step.examples), max(1, step.chosen_tokens))
        examples, tokens = self._step_size if training and self._step_size is not None else own_size
        per_example = losses.per_example
        if (router_loss := self._router_loss(scored)) is not None:
            per_example = per_example + self._router_weight() * router_loss.to(per_example.device)
            means.add("aux_loss", router_loss.expand(step.examples))
        loss = per_example.sum() / examples
        if losses.per_token is not None:
            loss = loss + losses.per_token.sum() / tokens
        if not training:
            means.add(_LOSS_PARTS[0], per_example)
            if losses.per_token is not None:
                means.add(_LOSS_PARTS[1], losses.per_token, count=step.chosen_tokens)
        return loss

    def _pop_metrics(self, mode: str) -> dict[str, float]:
        return self._means[mode].pop()

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._means["eval"] = Means(self.accelerator)
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        metrics = self._pop_metrics("eval")
        if parts := [metrics.pop(name) for name in _LOSS_PARTS if name in metrics]:
            output.metrics[f"{metric_key_prefix}_loss"] = sum(parts)
        # TRL logs the metrics of every evaluation set as eval_*, where the sets overwrite each other.
        for prefix in {metric_key_prefix, "eval" if metric_key_prefix.startswith("eval") else metric_key_prefix}:
            output.metrics.update({f"{prefix}_{name}": value for name, value in metrics.items()})
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # Only the loop's own logs, which every process makes.
        if "learning_rate" in logs and "loss" in logs or "train_runtime" in logs:
            logs.update(self._pop_metrics("train"))
        super().log(logs, *args, **kwargs)
