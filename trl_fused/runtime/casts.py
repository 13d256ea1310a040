"""Half-precision copies of float32 weights, which autocast would make again for each product of each pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trl_fused.compat.linears import read_projection
from trl_fused.compat.modules import Place, places_of
from trl_fused.kernels.cast.api import Caster, Pair
from trl_fused.model.anatomy import Anatomy


class Watched(NamedTuple):
    """Weights whose checksum each step takes anyway. A write through `.data` leaves no other sign."""

    weights: Callable[[], list[Tensor]]
    checksum: Callable[[], Tensor]


class WeightCasts:
    """Of the layers' linear parts and of the head. A copy keeps its address from step to step, for graphs.

    Those that are `watched` are cast again only when they have changed. Other frozen ones are cast for each step, as
    a checksum of their own would read as much as the cast does.
    """

    def __init__(self, anatomy: Anatomy, watched: Watched | None) -> None:
        owners = [each for parts in anatomy.layer_parts.values() for each in (*parts.linears, *parts.adapters)]
        read = {each for projection in filter(None, map(read_projection, owners)) for each in projection.parameters}
        read |= {getattr(each, "weight", None) for each in anatomy.projections if not anatomy.gives_rewards}
        places = {table[name]: (table, name) for table, name in places_of(anatomy.model.modules())}
        self._places: list[Place] = [place for each, place in places.items() if each in read and _is_wide(each)]
        self.model, self._watched = anatomy.model, watched
        self._cast_watched, self._cast_others = Caster(), Caster()
        self._checksum: Tensor | None = None  # of the watched weights, when they were cast
        self._copies: list[Tensor] = []
        self._current: dict[int, Tensor] = {}  # by the weight's address, which its twins share

    @property
    def size(self) -> int:
        """In bytes."""
        return 2 * sum(table[name].numel() for table, name in self._places)

    @property
    def are_made(self) -> bool:
        return bool(self._copies)

    @torch.no_grad()
    def refresh(self, dtype: torch.dtype) -> None:
        """Does nothing more until `end_step`."""
        if self._current or not self._places:
            return
        weights = [table[name] for table, name in self._places]
        self._copies = self._copies or [torch.empty_like(each, dtype=dtype) for each in weights]
        pairs = list(zip(weights, self._copies, strict=True))
        watched = set() if self._watched is None else set(self._watched.weights())
        self._cast_others([pair for pair in pairs if pair[0] not in watched])
        self._cast_if_changed([pair for pair in pairs if pair[0] in watched])
        self._current = {weight.data_ptr(): copy for weight, copy in pairs}

    def end_step(self) -> None:
        self._current = {}

    def release(self) -> None:
        """Graphs must go too."""
        self._copies, self._current, self._checksum = [], {}, None

    def of(self, weight: Tensor) -> Tensor | None:
        copy = self._current.get(weight.data_ptr())
        return copy if copy is not None and (copy.shape, copy.stride()) == (weight.shape, weight.stride()) else None

    def cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        copy = self.of(weight)
        return copy if copy is not None and copy.dtype == dtype else weight.to(dtype)

    def _cast_if_changed(self, pairs: list[Pair]) -> None:
        if self._watched is not None and pairs:
            before, now = self._checksum, self._watched.checksum()
            self._cast_watched(pairs, None if before is None or before.shape != now.shape else (before != now).any())
            self._checksum = now


def _is_wide(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype == torch.float32 and weight.numel() > 0
