"""What TRL's `__init__` can't be left to do: adapters, another chat template, and the model for images in CPO."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from peft import PeftModel
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from trl.chat_template_utils import clone_chat_template
from trl.trainer.utils import create_model_from_path, get_config_model_id

from trl_fused.compat.devices import try_triton_meanwhile
from trl_fused.compat.trl import adding_adapters
from trl_fused.model.as_passed import add_adapter, take_adapted
from trl_fused.model.weights import read_weight, write_weight
from trl_fused.tokens.chat_template_path import set_chat_template

_LACKS_TOKENS = (
    "The chat template of {} needs tokens that the model lacks, which here can be added only to a whole text model. "
    "Add and train them first, or name a Jinja file as chat_template_path."
)
_RESIZED_TO = 64  # TRL rounds an embedding's rows up to a multiple of this


@contextmanager
def keeping_the_start(trl_class: type, given: dict[str, Any], has_reference: bool) -> Iterator[None]:
    """Encloses TRL's `__init__`, whose arguments it may change. A policy with adapters can then be what it was."""
    model, args, separate = given["model"], given["args"], given.get("ref_model")
    if isinstance(separate, torch.nn.Module) and isinstance(model, torch.nn.Module) and separate is not model:
        _refuse_shared_weights(model, separate)
    is_reference = has_reference and separate is None
    sharded = bool(args.fsdp or args.deepspeed_plugin or parse_flag_from_env("ACCELERATE_USE_FSDP"))
    adapt: Any = partial(add_adapter, is_reference=is_reference, is_sharded=sharded)
    if isinstance(model, PeftModel) and given.get("peft_config") is None:
        take_adapted(model, is_reference, sharded)
        if is_reference:
            # TRL would make a copy of its own, by initialising the adapter again. So it is handed the model later.
            given["model"], given["peft_config"] = model.get_base_model(), model.peft_config[model.active_adapters[0]]
            adapt = lambda *args, **kwargs: model  # noqa: E731
    with adding_adapters(trl_class, adapt):
        yield


def _refuse_shared_weights(model: torch.nn.Module, reference: torch.nn.Module) -> None:
    trained = {each for each in model.parameters() if each.requires_grad}
    if name := next((name for name, each in reference.named_parameters() if each in trained), None):
        raise ValueError(
            f"ref_model shares {name} with the model, so it would be trained too. PEFT puts adapters into the model "
            "that it is given. Leave ref_model out, or load it separately."
        )


def start_triton(args: Any) -> None:
    """While the model is loaded and the rows are tokenized."""
    if getattr(args, "use_fused_loss", False):
        try_triton_meanwhile(args.device)


def with_chat_template(given: dict[str, Any]) -> None:
    """Changes the arguments of a trainer, by their names, for its `chat_template_path`."""
    if (path := getattr(given["args"], "chat_template_path", None)) is None or takes_template_as_it_is(given):
        return
    processor = given["processing_class"]
    if given.get("peft_config") or hasattr(given["model"], "peft_config") or hasattr(processor, "tokenizer"):
        raise ValueError(_LACKS_TOKENS.format(path))
    load_model(given)
    old = len(processor)
    clone_chat_template(given["model"], processor, path)
    if (reference := given.get("ref_model")) is not None and not isinstance(reference, str):
        reference.resize_token_embeddings(len(processor), mean_resizing=False)
        # The new tokens start out alike in both.
        for layer in ("get_input_embeddings", "get_output_embeddings"):
            weights = [getattr(each, layer)().weight for each in (given["model"], reference)]
            ours, theirs = map(read_weight, weights)
            theirs[old:] = ours[old:] if ours.shape == theirs.shape else theirs[:old].mean(0)
            write_weight(weights[1], theirs)


def takes_template_as_it_is(given: dict[str, Any]) -> bool:
    """Sets it, unless it needs further tokens."""
    processor = given["processing_class"] = given.get("processing_class") or load_processor(given)
    return set_chat_template(processor, given["args"].chat_template_path)


def refuse_added_tokens_under_adapter(given: dict[str, Any], has_head: bool) -> None:
    """TRL trains them under a new adapter whose head is its own. PEFT loads that only if the embedding has grown."""
    path = given["args"].chat_template_path
    config, tokenizer = load_config(given).get_text_config(), given["processing_class"]
    added = AutoTokenizer.from_pretrained(path).get_added_vocab()
    size = len(getattr(tokenizer, "tokenizer", tokenizer).get_vocab() | added)
    is_tied = has_head and getattr(config, "tie_word_embeddings", False)
    if not given.get("peft_config") or is_tied or _RESIZED_TO * math.ceil(size / _RESIZED_TO) < config.vocab_size:
        raise ValueError(_LACKS_TOKENS.format(path))


def load_config(given: dict[str, Any]) -> Any:
    model = given["model"]
    return AutoConfig.from_pretrained(model, **hub_options(given["args"])) if isinstance(model, str) else model.config


def hub_options(args: Any) -> dict[str, Any]:
    return {"revision": (args.model_init_kwargs or {}).get("revision"), "trust_remote_code": args.trust_remote_code}


def load_processor(given: dict[str, Any], kind: Any = None) -> Any:
    model, args = given["model"], given["args"]
    name = model if isinstance(model, str) else get_config_model_id(model.config)
    if kind is None:
        kind = AutoProcessor if hasattr(load_config(given), "vision_config") else AutoTokenizer
    return kind.from_pretrained(name, **hub_options(args))


def load_model(given: dict[str, Any]) -> None:
    args = given["args"]
    if isinstance(given["model"], str):
        options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        options |= {"device_map": None} if args.world_size > 1 else {}
        options |= {"quantization_config": config} if (config := given.pop("quantization_config", None)) else {}
        given["model"], args.model_init_kwargs = create_model_from_path(given["model"], **options), None
