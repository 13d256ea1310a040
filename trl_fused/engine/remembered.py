"""The reference's log-probs of the examples that it has seen, for later epochs and evaluations."""

from collections.abc import Callable

import torch
from torch import Tensor

from trl_fused.batch import to_device
from trl_fused.engine.parallel.single import Single

MOST_EXAMPLES = 2**21  # about 300 MiB of the host's memory


class RememberedLogps:
    """The values stay on the device, so that storing never waits for it.

    They serve only if the weights had one checksum whenever any of them was stored, and have it now.
    """

    def __init__(self, sum_weights: Callable[[], Tensor], device: torch.device) -> None:
        self._sum_weights, self._device = sum_weights, device
        self.forget()

    def forget(self) -> None:
        self._slots: dict[bytes, int] = {}
        self._table = torch.empty(0, 2, device=self._device)
        self._size = self._shared = 0
        self._checksum: Tensor | None = None
        self._same: Tensor | bool = True  # a tensor until the host has had to know
        self._latest: Tensor | None = None  # the checksum since the last `doubt`

    def doubt(self) -> None:
        """Call whenever the weights may have changed. Syncing writes through `.data`, which leaves no other sign."""
        self._latest = None

    def knows(self, keys: list[bytes]) -> bool:
        """Call before `store` too. Waits for the device if it has them all, once after each `doubt`."""
        self.look_at_weights()
        if all(key in self._slots for key in keys) and not self._holds():
            self.look_at_weights()
        return all(key in self._slots for key in keys)

    def recall(self, keys: list[bytes]) -> Tensor:
        """[examples, 2]; a single sequence's log-prob stands twice."""
        return self._table[to_device(torch.tensor([self._slots[key] for key in keys]), self._device)]

    def store(self, keys: list[bytes], logps: Tensor) -> None:
        """`logps` is [examples, sequences of each]."""
        start, stop = self._size, self._size + len(keys)
        if stop > MOST_EXAMPLES:
            return
        if stop > len(self._table):
            with torch.inference_mode(False):  # or training couldn't write to it after an evaluation in that mode
                self._table = torch.cat([self._table, self._table.new_empty(stop, 2)])
        self._table[start:stop] = logps
        self._slots.update(zip(keys, range(start, stop), strict=True))
        self._size = stop

    def share(self, parallel: Single) -> None:
        """Learns what the other processes have stored since the last call. Every process must call this."""
        if parallel.is_alone:
            return
        if self._slots:
            self.look_at_weights()
        # A process sees only its own shard change.
        if parallel.first(not self._holds()):
            self.forget()
        keys = [key for key, slot in self._slots.items() if slot >= self._shared]
        for others, logps in parallel.gather((keys, self.recall(keys).cpu() if keys else None)):
            if new := [index for index, key in enumerate(others) if key not in self._slots]:
                self.look_at_weights()
                self.store([others[index] for index in new], logps[new].to(self._device))
        self._shared = self._size

    def look_at_weights(self) -> Tensor:
        """Their checksum, which is taken once after each `doubt`."""
        if self._latest is None:
            self._latest = now = self._sum_weights()
            if self._checksum is None:
                self._checksum = now
            else:
                self._same = now.shape == self._checksum.shape and (now == self._checksum).all() & self._same
        return self._latest

    def _holds(self) -> bool:
        self._same = same = bool(self._same)
        if not same:
            self.forget()
        return same
