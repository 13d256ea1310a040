"""Gets a layer's side outputs, such as its router's logits, out of compiled code.

transformers' hooks append them to lists in a context variable, which the compiler can't read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import output_capturing

from trl_fused.compat.patching import replaced

Collected = dict[str, list[Any]]


class Relay:
    """Stands in for that variable."""

    collected: Collected | None = None

    def get(self) -> Collected | None:
        return self.collected

    def call(self, names: tuple[str, ...], forward: Callable[..., Any], /, *args: Any) -> tuple[Any, Collected]:
        """Within compiled code. Returns the side outputs of these names too."""
        collected: Collected = {name: [] for name in names}
        self.collected = collected
        output = forward(*args)
        self.collected = None
        return output, collected


@contextmanager
def relaying(relay: Relay) -> Iterator[Collected]:
    """Gives the lists that the model's pass is collecting, for the caller to extend."""
    collected = output_capturing._active_collector.get() or {}
    with replaced(output_capturing, "_active_collector", relay):
        yield {name: items for name, items in collected.items() if isinstance(items, list)}
