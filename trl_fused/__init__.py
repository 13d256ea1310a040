"""TRL's preference trainers with the same numbers, in less time and memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl_fused.data import load_preferences as load_preferences

# Names load on first use, so that the command answers at once and the loss modules never import TRL.
_HOMES = {
    "load_preferences": "data",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
