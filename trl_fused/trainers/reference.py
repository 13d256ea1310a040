"""What DPO and KTO share: a reference model, and the shape of their TRL parents."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from trl.trainer.utils import get_config_model_id

from trl_fused.batch import Examples, Sequences, build_sequences, to_device
from trl_fused.compat.patching import without_gradients
from trl_fused.compat.trl import without_trl_head
from trl_fused.engine.passes import PassScores, Wanted
from trl_fused.engine.reference import Reference, Summing
from trl_fused.model.anatomy import Anatomy
from trl_fused.model.weights import copy_weights, is_sharded, reference_copy
from trl_fused.runs.reference import ResumableReference
from trl_fused.runtime.padded import run_padded
from trl_fused.tokens.media import has_images
from trl_fused.trainers.loading import keeping_the_start, load_processor, start_triton, with_chat_template
from trl_fused.trainers.losses import Scores
from trl_fused.trainers.precompute import with_reference_logps
from trl_fused.trainers.rows import for_each, gathering_images, make_preparer
from trl_fused.trainers.token_count import CountsTokens

_TOKEN_KEYS = ("input_ids", "attention_mask", "completion_mask")
# Methods of TRL's DPO and KTO trainers, most of them from older releases.
_UNCALLED = {
    "get_batch_loss_metrics": "{} for the loss of each example, or compute_loss for that of a batch",
    "compute_reference_log_probs": "compute_ref_log_probs",
    "store_metrics": "log, or append to self._metrics",
    **dict.fromkeys(("get_batch_logps", "concatenated_inputs", "forward", "_compute_kl_logps"), "concatenated_forward"),
    **dict.fromkeys(("_compute_loss_liger", "_compute_logps"), "{} or concatenated_forward"),
    **dict.fromkeys(("tokenize_row", "process_row", "build_tokenized_answer", "_tokenize"), "_prepare_dataset"),
    "null_ref_context": "compute_ref_log_probs",
}
_PRECOMPUTED = ("ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps")


def read_sequences(batch: Mapping[str, Any], prefix: str = "") -> Sequences:
    """From a batch of TRL's DPO or KTO collators, which have cut it to length. Images serve every prefix."""
    if missing := [prefix + key for key in _TOKEN_KEYS if prefix + key not in batch]:
        raise ValueError(f"The batch lacks {', '.join(missing)}. A collator must return what TRL's own does.")
    others = (
        key for key in batch if key not in (*_TOKEN_KEYS, "label", "forks") and not key.startswith(("ref_", "KL_"))
    )
    extras = {key: batch.get(prefix + key, batch[key]) for key in others}
    return build_sequences(
        *(batch[prefix + key] for key in _TOKEN_KEYS), keep_width=True, extras=extras, forks=batch.get(prefix + "forks")
    )


def read_precomputed(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: torch.as_tensor(item).cpu() for key, item in batch.items() if key in _PRECOMPUTED}


class ReferenceTrainer(ResumableReference, CountsTokens):
    _trl_class: ClassVar[type]
    _config_class: ClassVar[type]
    _columns: ClassVar[tuple[str, str]]  # the names under which TRL's collator passes on precomputed log-probs
    _uncalled = _UNCALLED
    _started = _built = False

    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        if args is None:
            name = model if isinstance(model, str) else get_config_model_id(model.config)
            args = self._config_class(f"{name.split('/')[-1]}-{self._name}")
        start_triton(args)
        given = inspect.signature(self._trl_class).bind(model, ref_model, args, *more, **options).arguments
        self._own_reference, self._own_collator = ref_model is None, given.get("data_collator") is None
        self._rows = make_preparer(args, args.max_length, unpairs=self._sides == 1)
        with_chat_template(given)
        self._check_images(given)
        with without_trl_head(self._trl_class, self._load_model), keeping_the_start(self._trl_class, given, True):
            super().__init__(**given)
        self._start()
        self._plan_early()  # TRL lets go of a copy that only served to precompute.
        self._rows.keep_numbers(self._own_datasets())
        self._metrics, self._built = self._lists, True
        self._announce()

    def compute_ref_log_probs(self, model: nn.Module, inputs: Mapping[str, Any]) -> tuple[Tensor | None, ...]:
        """The reference's log-probs of a collated batch, as TRL's method of this name returns them.

        If `concatenated_forward` is overridden, they come from it too.
        """
        raise NotImplementedError

    def _set_up_objective(self) -> None:
        raise NotImplementedError

    def _summing(self) -> Summing:
        return Summing(self._sum_logps)

    def _wanted(self) -> Wanted:
        return super()._wanted()._replace(reference=None if self.precompute_ref_logps else self._summing())

    def _of_pass(self, scored: PassScores) -> Scores:
        if scored.reference is not None:
            logps, tokens = tuple(scored.reference.logps), scored.reference.token_logps
            return replace(super()._of_pass(scored), reference=logps, reference_tokens=tokens)
        examples = scored.layout.examples
        tokens = cache(partial(self._reference_tokens, examples))
        return replace(super()._of_pass(scored), reference=self._precomputed(examples), reference_tokens=tokens)

    def _of_batch(self, model: nn.Module, batch: Mapping[str, Any]) -> Scores:
        examples = self._examples(batch)
        # The reference goes first, while memory is free.
        with without_gradients():
            precomputed = self._precomputed(examples) if self.precompute_ref_logps else None
            reference = precomputed or self.compute_ref_log_probs(self._reference().model, batch)
        examples = self._with_terms_of_batch(model, batch, reference)
        tokens = cache(partial(self._reference_tokens, examples))
        return Scores(examples, self.concatenated_forward(model, batch), reference, tokens, True)

    def _with_terms_of_batch(self, model: nn.Module, batch: Mapping[str, Any], reference: Sequence[Any]) -> Examples:
        """What `_with_batch_terms` does for passes, through the methods that a subclass may have overridden."""
        return self._examples(batch)

    def _compute_loss(self, model: nn.Module, inputs: Mapping[str, Any], return_outputs: bool) -> Any:
        loss, scores = self._loss_of_batch(model, inputs)
        if not return_outputs:
            return loss
        if self.plan.fused_head:
            warnings.warn("compute_metrics and predict take full logits, which cost an extra pass.", stacklevel=1)
        with torch.no_grad():
            return loss, run_padded(model, to_device(scores.examples.sequences.unfolded()[0], self.args.device))

    # The rows.

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        return self._rows.tokenized(self._rows.checked(dataset, dataset_name), dataset_name, processing_class)

    def _check_images(self, given: dict[str, Any]) -> None:
        """TRL leaves rows with images to the collator, so they never reach `_prepare_dataset`."""
        train = gathering_images(given.get("train_dataset"), "train")
        if train is not None and has_images(next(iter(train), ())):
            given["processing_class"] = self.processing_class = given.get("processing_class") or load_processor(given)
            given["train_dataset"] = self._with_images(train, "train")
            given["eval_dataset"] = for_each(given.get("eval_dataset"), "eval", self._with_images)

    def _with_images(self, dataset: Any, name: str) -> Any:
        return self._rows.with_images(
            self._rows.checked(gathering_images(dataset, name), name), name, self.processing_class
        )

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        if self._is_vision_dataset and not isinstance(eval_dataset, str):
            eval_dataset = for_each(eval_dataset, "eval", self._with_images)
        return super().evaluate(eval_dataset, *args, **kwargs)

    # The reference.

    def _load_model(self, loader: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
        """The reference is the policy as it was passed, which may differ from the files that it once came from."""
        if not hasattr(self, "model"):
            return loader(*args, **kwargs)
        if not is_sharded(self.model):
            return reference_copy(self.model, self.args.device)
        reference: Any = loader(*args, **kwargs)
        if (size := Anatomy(self.model).input_size) != Anatomy(reference).input_size:
            reference.resize_token_embeddings(size, mean_resizing=False)
        copy_weights(self.model, reference)
        return reference

    def _start(self, reference_is_copy: bool = False) -> None:
        """Runs within TRL's `__init__` if that precomputes, and after it otherwise."""
        if self._started:
            return
        self._started = True
        if self._is_vision_dataset and (self._own_collator or type(self.data_collator).__module__.startswith("trl.")):
            self.data_collator = self._rows.image_collator(
                self.data_collator, self.train_dataset, self.processing_class
            )
        self._set_up_objective()
        if self.args.sync_ref_model and self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version == 1:
            raise ValueError("sync_ref_model is not supported under FSDP1. Set fsdp_version to 2.")
        super()._start(self._own_reference)

    def _has_reference(self) -> bool:
        # Under FSDP, the policy can't precompute in place of a reference.
        return self.ref_model is not None or not self.is_fsdp_enabled or hasattr(self.model, "peft_config")

    def _reference(self) -> Reference:
        if not self._loops and self.args.world_size == 1:
            self._plan_early()
        if self._models.reference is None:
            raise ValueError("The reference model is gone. Pass this data set as eval_dataset, or pass a ref_model.")
        return self._models.reference

    def _score_reference(self, model: nn.Module, examples: Examples) -> Tensor:
        """[sequences of each example, examples]. Any other model than the reference is scored as it is."""
        reference = self._reference()
        if model is reference.model or Anatomy(model).model is reference.scorer.anatomy.model:
            reference.remembered.doubt()  # A callback may call this, just after a sync.
            return reference.score(model, self._models.lay_out(examples), self._summing()).logps
        with without_gradients():
            layout, scored, _ = self._one_pass(model, examples, Wanted())
        return self._sum_logps(scored.tokens.logps, layout).view(examples.sides, -1)

    def _reference_tokens(self, examples: Examples) -> Tensor:
        if (reference := self._models.reference) is None or reference.is_policy:
            raise ValueError("precompute_ref_log_probs keeps only sums. For tokens, switch it off or pass a ref_model.")
        return reference.token_logps(reference.model, self._models.lay_out(examples))

    def _precomputed(self, examples: Examples) -> tuple[Any, ...]:
        if self._columns[0] not in examples.columns:
            raise ValueError("precompute_ref_log_probs is on, but the batch holds no reference log-probs.")
        return tuple(to_device(examples.columns.get(name), self.args.device) for name in self._columns)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        self._start()
        self.data_collator = self._rows.collator(self.data_collator)
        self._plan_early()
        self._note_who_precomputes()
        with self._loop():
            return with_reference_logps(self, dataset, name, batch_size)
