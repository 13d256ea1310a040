"""Other libraries' dense attention kernels behind one interface. Only their private calls take a log-sum-exp."""

import warnings
from abc import ABC, abstractmethod
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


def mark_length_dynamic(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


class DenseAttention(ABC):
    """Attention of Q queries on K keys. Tensors are contiguous [tokens, heads, size], and `lse` is [heads, Q]."""

    name: str

    def __init__(self, capability: tuple[int, int]) -> None:
        self.largest_head = 256 if capability == (9, 0) else 128

    def is_enabled(self) -> bool:
        return True

    def takes(self, dtype: torch.dtype, size: int, value_size: int) -> bool:
        half = dtype in (torch.bfloat16, torch.float16)
        return half and size == value_size and size % 8 == 0 and size <= self.largest_head

    @abstractmethod
    def forward(self, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        """The output and `lse`."""

    @abstractmethod
    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
        causal: bool,
        scale: float,
    ) -> list[Tensor]:
        """The gradients of query, key and value. `out` and `lse` may be those of more keys than these."""


class Cudnn(DenseAttention):
    name = "cuDNN"
    # Learnt from a forward pass, as they differ between releases of torch.
    _lse_tail: tuple[int, ...]
    _random_state: tuple[Tensor, ...]

    def is_enabled(self) -> bool:
        return torch.backends.cuda.cudnn_sdp_enabled()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *others = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_heads_first, (query, key, value)), None, True, 0.0, causal, False, scale=scale
        )
        self._lse_tail, self._random_state = tuple(lse.shape[3:]), tuple(others[4:6])
        return out[0].transpose(0, 1), lse.reshape(lse.shape[1:3])

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
        causal: bool,
        scale: float,
    ) -> list[Tensor]:
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(_heads_first, (grad, query, key, value, out)),
            lse.view(1, *lse.shape, *self._lse_tail),
            *self._random_state,  # not read without dropout
            *(None, None, None),  # no bias, and no ragged batch
            *(len(query), len(key), 0.0, causal),
            scale=scale,
        )
        return [part[0].transpose(0, 1) for part in grads]


def _heads_first(part: Tensor) -> Tensor:
    return part[None].transpose(1, 2)


class Flash3(DenseAttention):
    name = "FlashAttention 3"

    def __init__(self, capability: tuple[int, int]) -> None:
        super().__init__(capability)
        self._library: Any = import_module("flash_attn_interface")

    def forward(self, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        batch = query[None], key[None], value[None]
        out, lse, *_ = self._library._flash_attn_forward(*batch, softmax_scale=scale, causal=causal)
        return out[0], lse[0]

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
        causal: bool,
        scale: float,
    ) -> list[Tensor]:
        batch = [part[None] for part in (grad, query, key, value, out, lse)]
        dq, dk, dv = map(torch.empty_like, batch[1:4])
        self._library._flash_attn_backward(*batch, dq=dq, dk=dk, dv=dv, softmax_scale=scale, is_causal=causal)
        return [dq[0], dk[0], dv[0]]


class Flash4(DenseAttention):
    name = "FlashAttention 4"

    def __init__(self, capability: tuple[int, int]) -> None:
        super().__init__(capability)
        self._library: Any = import_module("flash_attn.cute.interface")

    def forward(self, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        batch = [part.detach()[None] for part in (query, key, value)]
        out, lse, *_ = self._library._flash_attn_fwd(*batch, softmax_scale=scale, causal=causal, return_lse=True)
        return out[0], lse[0]

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
        causal: bool,
        scale: float,
    ) -> list[Tensor]:
        batch = [part.detach()[None] for part in (query, key, value, out, grad, lse)]
        return [part[0] for part in self._library._flash_attn_bwd(*batch, softmax_scale=scale, causal=causal)[:3]]


@cache
def installed_backends(device: torch.device) -> list[DenseAttention]:
    """For an NVIDIA GPU, the preferred one first."""
    capability = torch.cuda.get_device_capability(device)
    offers: list[tuple[type[DenseAttention], bool]] = [
        (Flash3, capability[0] == 9 and find_spec("flash_attn_interface") is not None),
        # FlashAttention 2 has the same package name, and only 4 needs CUTLASS's Python package.
        (Flash4, capability[0] in (9, 10) and all(map(find_spec, ("flash_attn", "cutlass")))),
        (Cudnn, torch.backends.cudnn.is_available()),
    ]
    backends = []
    for kind, offered in offers:
        try:
            backends += [kind(capability)] if offered else []
        except Exception as error:
            warnings.warn(f"{kind.name} can't be imported, so long segments run without it: {error}", stacklevel=2)
    return backends
