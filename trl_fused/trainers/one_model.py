"""What the SFT and the reward trainer share: one model, and the shape of their TRL parents."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import trl
from trl.trainer.utils import get_config_model_id

from trl_fused.compat.patching import replaced
from trl_fused.tokens.chat_template_path import FILES
from trl_fused.trainers.loading import (
    keeping_the_start,
    refuse_added_tokens_under_adapter,
    start_triton,
    takes_template_as_it_is,
)
from trl_fused.trainers.token_count import CountsTokens


class OneModelTrainer(CountsTokens):
    _trl_class: ClassVar[type]
    _config_class: ClassVar[type]
    _uncalled = {"_compute_loss": "compute_loss", "_tokenize": "_prepare_dataset"}

    def __init__(self, model: Any, args: Any = None, *more: Any, **options: Any) -> None:
        if args is None:
            name = model if isinstance(model, str) else get_config_model_id(model.config)
            args = self._config_class(f"{name.split('/')[-1]}-{self._name}")
        elif not hasattr(args, "max_length"):
            args = self._config_class(**args.to_dict() | {"hub_token": args.hub_token})
        start_triton(args)
        given = inspect.signature(self._trl_class).bind(model, args, *more, **options).arguments
        has_head = self._trl_class is trl.SFTTrainer
        with (
            _with_template(given, has_head),
            self._initializing(given),
            keeping_the_start(self._trl_class, given, False),
        ):
            super().__init__(**given)
        self._start()
        self._rows.keep_numbers(self._own_datasets())
        self._metrics = self._lists
        self._announce()

    def _initializing(self, given: dict[str, Any]) -> AbstractContextManager[None]:
        """Encloses TRL's `__init__`, whose arguments it may change. Sets `_rows`."""
        raise NotImplementedError


@contextmanager
def _with_template(given: dict[str, Any], has_head: bool) -> Iterator[None]:
    """TRL would keep a byte order mark, and resize an adapter's base that has all the tokens."""
    args, has_adapter = given["args"], given.get("peft_config") or hasattr(given["model"], "peft_config")
    path = args.chat_template_path
    if path is not None and (has_adapter or path.endswith(FILES)):
        if takes_template_as_it_is(given):
            path = None
        else:  # A file brings no tokens.
            refuse_added_tokens_under_adapter(given, has_head)
    with replaced(args, "chat_template_path", path):
        yield
