"""Everything about a model, other than the values of its weights, that a plan, a graph or a log-prob rests on."""

from collections.abc import Collection, Iterator
from enum import IntEnum
from functools import partial
from inspect import getattr_static
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from trl_fused.compat.modules import (
    UNUSED_TABLES,
    WEIGHTS_TABLE,
    edits_of,
    global_hook_tables,
    has_gradient_hooks,
    home_of,
    hook_tables,
)
from trl_fused.compat.sharding import ENGINES
from trl_fused.model.anatomy import Anatomy

_PLAIN = (bool, int, float, str, type(None), np.generic)
Key = tuple[int, str]  # an attribute: its owner's id, and its name
# What the training loop sets for itself, and what doesn't change a forward pass.
_IGNORED = frozenset(
    "training gradient_checkpointing use_cache pad_token_id bos_token_id eos_token_id _is_hf_initialized "
    "_is_accelerate_prepared _output_capturing_hooks_installed "
    "_is_full_backward_hook _hf_peft_config_loaded ds_grads_remaining applied_pre_backward_ref_cnt "
    "architectures transformers_version dtype".split()
)
# Their hooks collect outputs, make embeddings differentiable, or work out weights, and a graph can replay that.
_LIBRARIES = ("transformers.", "peft.", "trl.", "torch.nn.utils.")
_FORM = attrgetter("shape", "dtype", "device", "requires_grad")
_FORWARD = partial(getattr_static, attr="forward")  # of a class


class Change(IntEnum):
    NONE = 0
    HARMLESS = 1  # to nothing that the description holds
    VALUES = 2  # such as an adapter's scale. Any value passes the check, but a graph holds the old one.
    STRUCTURE = 3


class Description(NamedTuple):
    """Holds no reference to the model."""

    modules: list[Any]
    settings: dict[Key, Any]  # plain attributes
    values: dict[Key, Any]  # adapters' scales, and tensors that are neither parameters nor buffers


class Fingerprint:
    """A model as it was at one time. Comparing takes a millisecond, unless something in the model has been assigned.

    Args:
        with_modes: Whether training mode counts, which it doesn't where a loop sets it.
        with_weights: Whether the weights' types and shapes do. Those of sharded weights change with every pass.
    """

    def __init__(self, model: nn.Module, with_modes: bool, with_weights: bool) -> None:
        self._model, self._with_modes, self._with_weights = model, with_modes, with_weights
        self._own_state: set[Key] = set()
        self.mere_values: set[Key] = set()  # settings that have been found not to matter to the check
        self._take()

    def change(self) -> Change:
        if self._is_untouched():
            return Change.NONE
        then, now = self.description, self._describe()
        settings = _differing(then.settings, now.settings)
        if then.modules != now.modules or settings - self.mere_values:
            return Change.STRUCTURE
        return Change.VALUES if settings or then.values != now.values else Change.HARMLESS

    def changed_settings(self) -> set[Key]:
        """Empty if modules have changed too."""
        then, now = self.description, self._describe()
        return _differing(then.settings, now.settings) - self.mere_values if then.modules == now.modules else set()

    def update(self) -> None:
        if not self._is_untouched():
            self._take()

    def update_after_own_passes(self) -> None:
        """What a model's passes change, such as a counter, is its state and no setting, and never counts again."""
        if not self._is_untouched():
            then, now = self.description, self._describe()
            self._own_state |= _differing(then.settings | then.values, now.settings | now.values)
            self._take()

    def let_go(self) -> None:
        """Of weights that the model may no longer have. Only `description` still serves."""
        for held in (self._values, self._parameters, self._loose):
            held.clear()

    def _is_untouched(self) -> bool:
        """Runs no Python for each module."""
        values = list(chain.from_iterable(self._filled))
        same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return same and not any(self._empty) and self._forms() == self._formed

    def _take(self) -> None:
        self.description = self._describe()
        # Every dict and list whose entries the description is made from.
        tables: list[Any] = list(global_hook_tables())
        # The weights from before sharding must not be kept alive.
        left_out = {*UNUSED_TABLES, *[WEIGHTS_TABLE] * (not self._with_weights)}
        for attributes in map(vars, self._owners()):
            inner = (item for name, item in attributes.items() if name not in left_out)
            tables += [attributes, *(item for item in inner if isinstance(item, dict | list))]
        self._filled = [table.values() if isinstance(table, dict) else table for table in tables if table]
        self._empty = [table for table in tables if not table]
        self._values: list[Any] = list(chain.from_iterable(self._filled))
        self._parameters: list[Tensor] = [*self._model.parameters()] if self._with_weights else []
        loose = (item for owner in self._owners() for _, items in _values(owner) for item in items)
        self._loose: list[Tensor] = [item for item in loose if isinstance(item, Tensor)]
        self._classes = set(map(type, self._model.modules()))
        self._formed = self._forms()

    def _forms(self) -> list[Any]:
        weights = [*map(_FORM, self._parameters), *map(has_gradient_hooks, self._parameters)]
        return [*weights, *map(edits_of, self._loose), *map(_FORWARD, self._classes)]

    def _owners(self) -> list[Any]:
        anatomy = Anatomy(self._model)
        return [anatomy.model.config, *anatomy.configs, *anatomy.tower_configs, *self._model.modules()]

    def _describe(self) -> Description:
        modules: list[Any] = [_hook_ids(global_hook_tables())]
        for module in self._model.modules():
            forward = _wrappers(module) if module is self._model else id(vars(module).get("forward"))
            weights = [(type(each), *_FORM(each)) for each in module.parameters(recurse=False) if self._with_weights]
            mode = self._with_modes and module.training
            kind = type(module), id(_FORWARD(type(module)))
            modules.append((id(module), kind, mode, forward, _hook_ids(hook_tables(module)), weights))
        settings, values = dict[Key, Any](), dict[Key, Any]()
        for owner in self._owners():
            settings |= {(id(owner), name): value for name, value in _settings(owner)}
            values |= {(id(owner), name): list(map(_identity, items)) for name, items in _values(owner)}
        for key in values.keys() | self._own_state:
            settings.pop(key, None)
        return Description(modules, settings, {key: values[key] for key in values.keys() - self._own_state})


def has_users_hooks(model: nn.Module) -> bool:
    tables = chain(global_hook_tables(), *map(hook_tables, model.modules()))
    return any(not home_of(hook).startswith(_LIBRARIES + ENGINES) for table in tables for hook in table.values())


def has_users_forward(model: nn.Module) -> bool:
    """Whether a pass runs a module's code that isn't one of the libraries'."""
    homes = {home_of(type(module).forward) for module in model.modules()}
    known = ("torch.", "bitsandbytes.", *_LIBRARIES)
    return any(map(_wrappers, model.modules())) or not all(home.startswith(known) for home in homes)


def _differing(then: dict[Key, Any], now: dict[Key, Any]) -> set[Key]:
    return {key for key in then.keys() | now.keys() if then.get(key, ...) != now.get(key, ...)}


def _wrappers(model: nn.Module) -> list[int]:
    """The user's, round the outermost forward. The training loop adds autocast there."""
    found, function = [], vars(model).get("forward")
    while (function := getattr(function, "__func__", function)) not in (None, type(model).forward):
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        found += [] if home.startswith(("accelerate.", "torch.", "transformers.")) else [id(function)]
        function = getattr(function, "__wrapped__", None)
    return found


def _values(owner: object) -> Iterator[tuple[str, Collection[Any]]]:
    for name, value in vars(owner).items():
        if name == "scaling" and isinstance(value, dict):
            yield name, value.values()
        elif isinstance(value, Tensor):
            yield name, [value]


def _identity(value: Any) -> Any:
    return value if isinstance(value, _PLAIN) else (id(value), isinstance(value, Tensor) and edits_of(value))


def _hook_ids(tables: Collection[dict[int, Any]]) -> list[int]:
    # These two add and remove their own as a run goes on.
    return [
        key
        for table in tables
        for key, hook in table.items()
        if not home_of(hook).startswith(("transformers.", "peft."))
    ]


def _settings(owner: object) -> Iterator[tuple[str, Any]]:
    """Its plain attributes, such as a dropout rate, and copies of its lists and dicts of those."""
    for name, value in vars(owner).items():
        if name in _IGNORED:
            continue
        if isinstance(value, _PLAIN):
            # PEFT writes one active adapter in both ways.
            yield name, [value] if name == "_active_adapter" else value
        elif type(value) in (list, tuple, dict) and value:
            items = value.values() if isinstance(value, dict) else value
            if all(isinstance(item, _PLAIN) for item in items):
                yield name, type(value)(value)
