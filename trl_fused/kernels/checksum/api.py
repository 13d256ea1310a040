"""The checksum of many tensors: in one launch where Triton runs, and piece by piece elsewhere."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from trl_fused.compat.devices import runs_triton
from trl_fused.kernels.blocks import BlockTable, Span, is_aligned
from trl_fused.kernels.parts import up_to

_LANES, _ROUNDS = 1024, 64  # a program reads so many words at once, so many times
_CPU_PIECE, _PIECE = 2**16, 2**23  # words, in PyTorch: what stays in a CPU's cache, and what is worth a launch


class Checksum:
    """Keeps the table of addresses from call to call."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._blocks = device, BlockTable(_LANES * _ROUNDS, 4)

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """An int64 vector on the device."""
        spans, others = list[Span](), list[Tensor]()
        launches = runs_triton(self._device)
        index = self._device.index if self._device.index is not None or not launches else torch.cuda.current_device()
        for tensor in tensors:
            if launches and tensor.get_device() == index and is_aligned(tensor):
                spans.append((tensor.data_ptr(), tensor.nbytes // 4))
            else:
                others.append(tensor)
        sums = [torch.zeros(1, dtype=torch.int64, device=self._device)]
        sums += [each.to(self._device) for each in in_pieces(others)]
        return torch.cat([*sums, self.in_one_launch(spans)] if spans else sums)

    def in_one_launch(self, spans: list[Span]) -> Tensor:
        """Each span is an address and a number of 32-bit words."""
        from trl_fused.kernels.checksum.kernel import sum_blocks

        table = self._blocks(spans, self._device)
        sums = torch.empty(len(table), dtype=torch.int64, device=self._device)
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            sum_blocks[(len(sums),)](table, _factors(self._device, _LANES), sums, _LANES, _ROUNDS)
        return sums


def in_pieces(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Large tensors are cut, and small ones joined."""
    for (device, _), alike in groupby(map(_words, tensors), lambda words: (words.device, words.dtype)):
        factors = _factors(device, _CPU_PIECE if device.type == "cpu" else _PIECE)
        pieces = (each for words in alike for each in words.split(len(factors)))
        for part in up_to(len(factors), pieces, Tensor.numel):
            words = torch.cat(part) if part[1:] else part[0]
            yield (words * factors[: len(words)]).sum(0, keepdim=True)


def _words(tensor: Tensor) -> Tensor:
    data = tensor.data.reshape(-1).contiguous().view(torch.uint8)
    return data.view(torch.int32) if data.numel() % 4 == data.storage_offset() % 4 == 0 else data


@cache
def _factors(device: torch.device, count: int) -> Tensor:
    """Odd, so that no change of a single word is lost."""
    with torch.inference_mode(False):
        return (torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(0), device="cpu") | 1).to(device)
