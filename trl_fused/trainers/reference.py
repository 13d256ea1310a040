"""What DPO and KTO share: a reference model, and the shape of their TRL parents."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
from datasets import Dataset
from datasets.fingerprint import Hasher
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from trl_fused.batch import Sequences, build_sequences
from trl_fused.compat.patching import in_mode, without_gradients
from trl_fused.compat.trl import get_config_model_id, prepare_deepspeed, use_adapter, without_trl_head
from trl_fused.kernels.head import Detail
from trl_fused.model.weights import fingerprint, is_sharded, read_weights, reference_copy, write_weights
from trl_fused.runtime.padded import run_padded
from trl_fused.runtime.scorer import Scored, Scorer
from trl_fused.step.step import Step
from trl_fused.trainers.base import FusedTrainer
from trl_fused.trainers.batches import BatchCollator
from trl_fused.trainers.checkpoints import ResumableReference
from trl_fused.trainers.precompute import with_reference_logps
from trl_fused.trainers.row_checks import CheckedTokens
from trl_fused.trainers.set_up import first_objection

_TOKEN_KEYS = ("input_ids", "attention_mask", "completion_mask")


def read_sequences(batch: Mapping[str, Any], prefix: str = "") -> Sequences:
    """From a batch of TRL's DPO or KTO collators, which have cut it to length. Images serve every prefix."""
    if missing := [prefix + key for key in _TOKEN_KEYS if prefix + key not in batch]:
        raise ValueError(f"The batch lacks {', '.join(missing)}. A collator must return what TRL's own does.")
    others = (key for key in batch if key not in (*_TOKEN_KEYS, "label") and not key.startswith(("ref_", "KL_")))
    extras = {key: batch.get(prefix + key, batch[key]) for key in others}
    return build_sequences(*(batch[prefix + key] for key in _TOKEN_KEYS), keep_width=True, extras=extras)


class ReferenceTrainer(CheckedTokens, ResumableReference, FusedTrainer):
    _trl_class: ClassVar[type]
    _config_class: ClassVar[type]
    _precompute_engine: Any

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        if args is None:
            name = model if isinstance(model, str) else get_config_model_id(model.config)
            args = self._config_class(f"{name.split('/')[-1]}-{self._name}")
        self._own_reference = ref_model is None
        self._tokens_seen = 0  # by this process, since they were last added up
        with without_trl_head(self._trl_class, self._load_model):
            super().__init__(model, ref_model, args, data_collator, train_dataset, eval_dataset, *more, **options)
        self._start()
        if self.ref_model is None and self.is_fsdp_enabled and not self._policy.anatomy.is_peft:
            self._reference = None  # TRL has let go of a copy that only served to precompute.
        self._announce()

    def compute_ref_log_probs(self, model: nn.Module, inputs: Mapping[str, Any]) -> tuple[Tensor | None, ...]:
        """The reference's log-probs of a collated batch, as TRL's method of this name returns them."""
        return (*self._score_reference(model, self._step(inputs)).values(), None)[:2]

    def _reference_columns(self, scored: Scored, step: Step) -> dict[str, Tensor]:
        """The reference's log-probs under the names that TRL's collator passes on, one for each example."""
        raise NotImplementedError

    def _set_up_objective(self) -> None:
        raise NotImplementedError

    def _load_model(self, loader: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
        """The reference is the policy as it was passed, which may differ from the files that it once came from."""
        if "model" not in vars(self):
            return loader(*args, **kwargs)
        if not is_sharded(self.model):
            return reference_copy(self.model, self.args.device)
        reference = loader(*args, **kwargs)
        write_weights(reference, dict(read_weights(self.model)))
        return reference

    def _start(self) -> None:
        """Runs within TRL's `__init__` if that precomputes, and after it otherwise."""
        if "_policy" in vars(self):
            return
        self._set_up_objective()
        super()._start()
        policy = self._policy
        if self.args.sync_ref_model and self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version == 1:
            raise ValueError("sync_ref_model is not supported under FSDP1. Set fsdp_version to 2.")
        model, shares_weights = self._reference_model(), self.ref_model is None
        self._reference = Scorer(
            model,
            policy.request,
            policy.run,
            trains=shares_weights,
            autocast=self.accelerator.autocast,
            role=self._reference_adapter,
            agree=first_objection,
        )
        if not policy.run.sharded:
            if self._own_reference:
                self._reference.adopt(policy.findings)
            self._reference.verify(model)
        self._check_against_model()

    def _reference_model(self) -> nn.Module:
        return self.model if self.ref_model is None else self.ref_model

    def _reference_adapter(self) -> AbstractContextManager[Any]:
        if self.ref_model is not None or not self._policy.anatomy.is_peft:
            return nullcontext()
        model = self._policy.anatomy.model
        # TRL keeps a copy of an adapter that was trained before under the name "ref".
        return use_adapter(model, "ref" if "ref" in model.peft_config else None)

    @without_gradients()
    def _score_reference(self, model: nn.Module, step: Step) -> dict[str, Tensor]:
        assert self._reference is not None
        return self._reference_columns(self._reference.score(model, step.inputs), step)

    def _score_both(self, model: nn.Module, step: Step, detail: Detail) -> tuple[Scored, Mapping[str, Tensor]]:
        """The policy's scores and the reference's log-probs."""
        policy = self._policy
        # The reference goes first, while memory is free. But switching adapters off is slow on the host, and the
        # policy's pass keeps the device busy meanwhile. A packed model draws no random numbers, so the order is free.
        policy_first = self.ref_model is None and policy.plan.packing and not policy.run.sharded
        reference = None if policy_first else self._reference_logps(step)
        scored = policy.score(model, step.inputs, detail, self.aux_loss_enabled)
        return scored, self._reference_logps(step) if reference is None else reference

    def _reference_logps(self, step: Step) -> Mapping[str, Tensor]:
        if not self.precompute_ref_logps:
            return self._score_reference(self._reference_model(), step)
        if not any(key.startswith("ref_") for key in step.batch):
            raise ValueError("precompute_ref_log_probs is on, but the batch holds no reference log-probs.")
        return step.batch

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Dataset:
        if not isinstance(dataset, Dataset):
            raise ValueError("precompute_ref_log_probs needs a Dataset and can't serve a stream. Switch one off.")
        self._start()
        if self._reference is None:
            raise ValueError("The reference model is gone. Pass this data set as eval_dataset, or pass a ref_model.")
        model = self._reference_model()
        if self.ref_model is None and self.is_deepspeed_enabled:
            # Before training, only an engine puts the weights on the device and gathers them.
            self._precompute_engine = model = self._precompute_engine or prepare_deepspeed(model, self.accelerator)
        collator = BatchCollator(self.data_collator, self._input_builder(training=False))
        options = [
            getattr(self.args, name, None) for name in ("max_length", "truncation_mode", "ld_alpha", "bf16", "fp16")
        ]
        settings = (
            self._name,
            self._reference_fingerprint,
            Hasher.hash(self.data_collator),
            self._policy.request.fused,
            options,
        )
        with in_mode(model, False):
            return with_reference_logps(
                self,
                dataset,
                name,
                batch_size,
                collator,
                lambda batch: self._score_reference(model, self._step(batch)),
                settings,
            )

    @cached_property
    def _reference_fingerprint(self) -> str:
        return fingerprint(self._reference_model())

    def _compute_loss(self, model: nn.Module, inputs: Mapping[str, Any], return_outputs: bool) -> Any:
        loss = self._loss(model, inputs)
        if not return_outputs:
            return loss
        if self._policy.plan.fused_head:
            warnings.warn("compute_metrics and predict take full logits, which cost an extra pass.", stacklevel=1)
        with torch.no_grad():
            return loss, run_padded(model, self._step(inputs).sequences)

    def _count_tokens(self, step: Step) -> None:
        if self.model.training:
            self._tokens_seen += step.tokens

    def _add_up_tokens(self) -> int:
        """Every process must call this."""
        seen = self.accelerator.reduce(torch.tensor(self._tokens_seen, device=self.args.device), "sum")
        self._total_train_tokens += int(seen)
        self._tokens_seen = 0
        return self._total_train_tokens

    def _resume_tokens(self, total: int) -> None:
        self._tokens_seen, self._total_train_tokens = 0, total

    def _pop_metrics(self, mode: str) -> dict[str, float]:
        metrics = super()._pop_metrics(mode)
        return metrics and {**metrics, "num_tokens": float(self._add_up_tokens())}

    def _router_loss(self, scored: Scored) -> Tensor | None:
        if not self.aux_loss_enabled:
            return None
        if not scored.router_logits:
            return scored.groups[0].logps.new_zeros(())
        # As in TRL, Mixtral's formula serves every family.
        top_k, experts = self._policy.anatomy.config.num_experts_per_tok, scored.router_logits[0].shape[-1]
        return load_balancing_loss_func(scored.router_logits, experts, top_k, scored.router_weights)

    def _router_weight(self) -> float:
        return self.router_aux_loss_coef
