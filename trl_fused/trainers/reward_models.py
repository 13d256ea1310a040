"""Sees to it that a saved reward adapter gives, on its base, the rewards that it was trained to give."""

import copy
import warnings
from contextlib import suppress
from typing import Any

import torch
from peft import PeftModel, TaskType
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from trl_fused.compat.transformers import without_zero3
from trl_fused.model.anatomy import Anatomy
from trl_fused.trainers.loading import hub_options, load_config, load_processor

_REMEDY = (
    "An adapter is saved without it. Load the base with pad_token_id=tokenizer.pad_token_id, or run `trl-fused merge`, "
    "or the reward is read at another token."
)
_SAVED_BY_PEFT = ("score", "classifier")
_CONVERSATION = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def keep_rewards(given: dict[str, Any]) -> None:
    """Changes the arguments of a trainer, by their names."""
    model, args, adapter = given["model"], given["args"], given.get("peft_config")
    if not isinstance(model, str) and not Anatomy(model).gives_rewards:
        raise ValueError(
            f"{type(model).__name__} gives no reward. Pass the model's name, or load it with "
            "AutoModelForSequenceClassification and num_labels=1."
        )
    tokenizer = given.get("processing_class") or load_processor(given, AutoTokenizer)
    given["processing_class"] = tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if adapter is not None or isinstance(model, PeftModel):
        options, config = hub_options(args), load_config(given)
        has_head = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        has_head &= config.num_labels == 1
        new = [] if has_head else _new_modules(model, config, args)
        if adapter is not None:
            given["peft_config"] = _with_head(adapter, new)
        elif frozen := next((name for name in new if not _is_trained(model.get_base_model().get_submodule(name))), ""):
            raise ValueError(
                f"The model's {frozen} layer is new, and the adapter neither trains nor saves it. Give the adapter's "
                f"config task_type='SEQ_CLS' and modules_to_save={new}."
            )
        pad, name = config.get_text_config().pad_token_id, config.name_or_path
        _pad_as_the_base(tokenizer, pad, args)
        with suppress(OSError, ValueError):  # The base may never have been saved.
            saved = AutoConfig.from_pretrained(name, **options).get_text_config().pad_token_id if name else pad
            if saved != pad and (saved is not None or _may_end_a_text(tokenizer.pad_token, tokenizer, args)):
                warnings.warn(f"The model's pad_token_id isn't that of its base's files. {_REMEDY}", stacklevel=1)


def _new_modules(model: Any, config: Any, args: Any) -> list[str]:
    """Those that the base's files lack, and that would be drawn anew each time it is loaded."""
    kind, options = AutoModelForSequenceClassification, hub_options(args)
    if isinstance(model, str):
        with torch.device("meta"), without_zero3():
            model = kind.from_config(copy.deepcopy(config), trust_remote_code=args.trust_remote_code)
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    names = [name for name, each in model.named_children() if _is_outer(each)]
    names += [f"{model.base_model_prefix}.pooler"] * (getattr(model.base_model, "pooler", None) is not None)
    if all(name.endswith(_SAVED_BY_PEFT) for name in names) or not config.name_or_path:
        return [name for name in names if name.endswith(_SAVED_BY_PEFT)]
    with torch.random.fork_rng(devices=[]), without_zero3():
        found = kind.from_pretrained(config.name_or_path, output_loading_info=True, **options)[1]["missing_keys"]
    return [name for name in names if name.endswith(_SAVED_BY_PEFT) or any(key.startswith(f"{name}.") for key in found)]


def _is_outer(module: nn.Module) -> bool:
    return not isinstance(module, PreTrainedModel) and bool(list(module.parameters()))


def _is_trained(module: nn.Module) -> bool:
    return isinstance(module, ModulesToSaveWrapper) or all(each.requires_grad for each in module.parameters())


def _with_head(adapter: Any, new: list[str]) -> Any:
    if adapter.task_type not in (None, TaskType.SEQ_CLS):
        raise ValueError(f"The adapter's task_type is {adapter.task_type}. A reward model needs 'SEQ_CLS'.")
    if new:
        adapter = copy.deepcopy(adapter)
        adapter.task_type = TaskType.SEQ_CLS
        if others := [name for name in new if not name.endswith(_SAVED_BY_PEFT)]:
            adapter.modules_to_save = list(dict.fromkeys([*(adapter.modules_to_save or ()), *others]))
    return adapter


def _may_end_a_text(token: str, tokenizer: Any, args: Any) -> bool:
    written = tokenizer.apply_chat_template(_CONVERSATION, tokenize=False) if tokenizer.chat_template else ""
    return str(token) in f"{written} {tokenizer.chat_template} {tokenizer.eos_token} {args.eos_token}"


def _pad_as_the_base(tokenizer: Any, base_pad: int | None, args: Any) -> None:
    """The reward is read at the last token that isn't the config's pad token, and an adapter is saved without a config.

    So the pad token must be the base's own or, if that has none, one that ends no text.
    """
    if base_pad is not None and 0 <= base_pad < len(tokenizer):
        wanted = tokenizer.convert_ids_to_tokens(base_pad)
        if args.pad_token not in (None, wanted):
            raise ValueError(f"pad_token isn't saved with an adapter, whose base has {wanted!r}. Leave it out.")
        tokenizer.pad_token = wanted
        return
    special = [each.content for each in tokenizer.added_tokens_decoder.values() if each.special]
    spare = [each for word in ("pad", "reserved", "unused") for each in special if word in each.lower()]
    options = [args.pad_token] if args.pad_token else [tokenizer.pad_token, *spare, tokenizer.unk_token]
    if free := next((each for each in options if each and not _may_end_a_text(each, tokenizer, args)), None):
        tokenizer.pad_token = free
    else:
        warnings.warn(f"The pad token is the end token, and the adapter's base names none. {_REMEDY}", stacklevel=1)
