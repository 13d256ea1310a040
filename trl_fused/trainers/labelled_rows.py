"""The rows of CPO and ORPO. TRL's own `__init__` would tokenize them in its way, and knows no images."""

import inspect
import sys
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import Trainer
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

from trl_fused.compat.patching import replaced
from trl_fused.compat.tokenize_row import detached_tokenize_row
from trl_fused.tokens.cache import afresh
from trl_fused.tokens.columns import labelled_pair
from trl_fused.tokens.media import has_images
from trl_fused.tokens.rows import SIDES
from trl_fused.tokens.template import Turn
from trl_fused.tokens.tokenize import RowTokenizer, TokenRow
from trl_fused.trainers.loading import keeping_the_start, load_model, load_processor, start_triton, with_chat_template
from trl_fused.trainers.overrides import is_overridden
from trl_fused.trainers.rows import columns_of, for_each, gathering_images, make_preparer

_OWN = ("_input_ids", "_attention_mask", "_labels")  # TRL's collator pads every column whose name ends so


class LabelledRows(Trainer):
    _is_vision_dataset = _from_conversations = False

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        trls = next(each for each in type(self).__mro__ if each.__module__.startswith("trl.experimental"))
        start_triton(args)
        given = inspect.signature(trls).bind(model, args, *more, **options).arguments
        self._subclass_attributes = list(vars(self))
        whole = args.max_length is None and getattr(args, "within_context", False)
        self._rows = make_preparer(args, args.max_length, labelled=True)
        train, evaluation = (for_each(given.get(f"{name}_dataset"), name, self._checked) for name in ("train", "eval"))
        with_chat_template(given)
        self._is_vision_dataset = train is not None and has_images(columns_of(train))
        if self._is_vision_dataset:
            processor = given.get("processing_class") or load_processor(given)
            self._rows.with_images(train.take(1), "train", processor)
            load_model(given)
            given["processing_class"] = processor.tokenizer
        for name, rows in (("train_dataset", train), ("eval_dataset", evaluation)):
            given[name] = None if rows is None else Dataset.from_dict({"prompt": []})
        options = args.model_init_kwargs
        if isinstance(given["model"], str):
            alone = args.world_size == 1 and args.device.type not in ("cpu", "mps")
            options = {"dtype": "float32", "device_map": "auto" if alone else None} | (options or {})  # as for DPO
        # TRL would take None for 512.
        with (
            replaced(args, "max_length", sys.maxsize if whole else args.max_length),
            replaced(args, "model_init_kwargs", options),
            keeping_the_start(trls, given, False),
        ):
            super().__init__(**given)
        cut = None if whole or self.is_encoder_decoder else self.max_length
        self._rows = make_preparer(args, cut, labelled=True)
        self._rows.within_context &= not self.is_encoder_decoder
        self._rows.know_model(self.model)
        if self._is_vision_dataset:
            self._take_images(processor, train)
        self.train_dataset = for_each(train, "train", self._tokenized)
        self.eval_dataset = for_each(evaluation, "eval", self._tokenized)
        if whole and self.generate_during_eval:
            self.max_length: int = self._rows.longest
        self._rows.keep_numbers(self._own_datasets())

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        def prepared(dataset: Any, name: str) -> Any:
            is_raw = isinstance(dataset, Dataset | IterableDataset) and "chosen_labels" not in columns_of(dataset)
            return self._tokenized(self._checked(dataset, name), name) if is_raw else dataset

        return super().evaluate(for_each(eval_dataset, "eval", prepared), *args, **kwargs)

    def tokenize_row(self, feature: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The ids and labels of a pair of texts. Rows go through it only if it is overridden."""
        if self.is_encoder_decoder:
            return super().tokenize_row(feature, *args, **kwargs)
        tokenizer = self._text_tokenizer = vars(self).get("_text_tokenizer") or RowTokenizer(
            self.processing_class, self._from_conversations
        )
        texts = [[Turn(feature["prompt"], feature[side])] for side in SIDES]
        (row,) = tokenizer.encode([texts]) if tokenizer.chat else tokenizer([feature], SIDES)
        assert isinstance(row, TokenRow)
        return {name: ids for name, ids in labelled_pair(row, self.max_length).items() if not name.endswith("_forks")}

    def _checked(self, dataset: Any, name: str) -> Dataset:
        if not isinstance(dataset, Dataset):
            raise ValueError(f"The {name} dataset is a {type(dataset).__name__}; {self._name} needs a Dataset.")
        return self._rows.checked(gathering_images(dataset, name), name)

    def _take_images(self, processor: Any, train: Dataset) -> None:
        if self.generate_during_eval:
            raise ValueError("generate_during_eval doesn't take images. Switch it off.")
        self.processing_class = processor
        if self.use_dpo_data_collator:
            collate = DataCollatorForVisionPreference(processor, max_length=self._rows.rules.max_length)
            self.data_collator = self._rows.image_collator(collate, train, processor)
        if self.args.ddp_find_unused_parameters is None:
            self.args.ddp_find_unused_parameters = True  # A batch without images leaves the vision tower out.

    def _tokenized(self, rows: Dataset, name: str) -> Dataset:
        if self._is_vision_dataset:
            return self._rows.with_images(rows, name, self.processing_class)
        if self.use_dpo_data_collator:
            own = [each for each in rows.column_names if each.endswith(_OWN) and "int" not in str(rows.features[each])]
            rows = rows.remove_columns(own)
        prepared = self._rows.tokenized(rows, name, self.processing_class)
        if not (self.is_encoder_decoder or is_overridden(self, "tokenize_row")):
            return prepared
        if self._rows.has_turns:
            raise ValueError(
                f"The {name} dataset has answers of several turns, and tokenize_row takes one text for each."
            )
        # What `tokenize_row` finds in TRL, where it runs before the trainer has a model.
        attributes = {
            key: value
            for key, value in vars(self).items()
            if key in ("processing_class", *self._subclass_attributes) or isinstance(value, int | float | str | None)
        }
        attributes["_from_conversations"] = not isinstance(rows[0]["chosen"], str)
        texts = prepared.remove_columns([each for each in prepared.column_names if each.endswith(_OWN)])
        with self.args.main_process_first():
            return texts.map(
                detached_tokenize_row(type(self), attributes), num_proc=self.args.dataset_num_proc, **afresh(texts)
            )
