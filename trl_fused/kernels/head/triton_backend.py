"""Launches the head's Triton kernels."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trl_fused.compat.devices import uses_tf32
from trl_fused.kernels.head import kernels
from trl_fused.kernels.head.backend import Backend, RowState, Slab
from trl_fused.kernels.head.tiles import choose_tiles
from trl_fused.kernels.head.types import Detail

_PARTS = {Detail.LOGPS: 2, Detail.METRICS: 4, Detail.COLLISION: 5}
_TRITON_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_OPTIONS = {"enable_fp_fusion": True}  # Triton's default differs between releases
_ROW_BLOCK = 1024
_FOLD_ROWS = 16
_REPAIR_PROGRAMS = 4  # per row tile


class _Projection(NamedTuple):
    """The projection kernel's arguments for one slab, worked out once: a slow host takes longer than a small slab."""

    operands: tuple[Any, ...]
    settings: dict[str, Any]
    row_tiles: int
    column_tiles: int
    programs: int

    def launch(self, parts: Tensor | None) -> None:
        """Writes each tile's totals, if given `parts` [column tiles, count, N]."""
        count = 0 if parts is None else parts.shape[1]
        kernels.project[(self.programs,)](*self.operands, parts, None, PARTS=count, REPAIR=False, **self.settings)

    def repair(self, raised: Tensor) -> None:
        grid = (self.row_tiles, _REPAIR_PROGRAMS)
        kernels.project[grid](*self.operands, None, raised, PARTS=0, REPAIR=True, **self.settings)


class TritonBackend(Backend):
    name = "triton"
    granule = 256

    def target_logits(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        n, size = self.hidden.shape
        out = self.hidden.new_empty(n, dtype=torch.float32)
        with self._device():
            kernels.target_logit[(n,)](
                *(self.hidden, weight, bias, self.targets, out, *weight.stride()),
                H=size,
                BLOCK=_ROW_BLOCK,
                **self._transform_arguments(bias),
                **_OPTIONS,
            )
        return out

    def scan(self, slab: Slab, state: RowState, detail: Detail, exps: Tensor | None) -> None:
        (n, size), part_count = self.hidden.shape, _PARTS[detail]
        projection = self._projection(slab, state.shift, exps)
        parts = self.hidden.new_empty(projection.column_tiles, part_count, n, dtype=torch.float32)
        raised = self.hidden.new_empty(n, dtype=torch.int32)
        with self._device():
            projection.launch(parts)
            kernels.fold[(_blocks(n, _FOLD_ROWS),)](
                *(parts, state.totals, state.shift, raised, state.product, n, projection.column_tiles),
                H=size,
                PARTS=part_count,
                RESCALE=state.product is not None,
                ROWS=_FOLD_ROWS,
                TILES=64,
                **_OPTIONS,
            )
            if exps is not None:
                projection.repair(raised)

    def exponentiate(self, slab: Slab, shift: Tensor, exps: Tensor) -> None:
        with self._device():
            self._projection(slab, shift, exps).launch(None)

    def hidden_grad(self, product: Tensor, weight: Tensor, own: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        n, size = product.shape
        out = torch.empty_like(product, dtype=dtype)
        with self._device():
            kernels.hidden_grad[(n, _blocks(size, _ROW_BLOCK))](
                *(product, weight, self.targets, own, factor, out, *weight.stride()),
                H=size,
                BLOCK=_ROW_BLOCK,
                PRECISION=_TRITON_TYPES[self.precision],
                **_OPTIONS,
            )
        return out

    def _projection(self, slab: Slab, shift: Tensor, exps: Tensor | None) -> _Projection:
        (n, size), width = self.hidden.shape, slab.weight.shape[0]
        capability, processors = _chip(self.hidden.device)
        aligned = size % 8 == 0 and self.hidden.data_ptr() % 16 == 0 and slab.weight.data_ptr() % 16 == 0
        tiles = choose_tiles(capability, self.dtype.itemsize, aligned)
        row_tiles, column_tiles = _blocks(n, tiles.rows), _blocks(width, tiles.columns)
        programs = min(row_tiles * column_tiles, processors) if tiles.tma else row_tiles * column_tiles

        def tiled(tensor: Tensor | None, *block: int) -> Any:
            return TensorDescriptor.from_tensor(tensor, list(block)) if tiles.tma and tensor is not None else tensor

        operands = (
            tiled(self.hidden, tiles.rows, tiles.depth),
            tiled(slab.weight, tiles.columns, tiles.depth),
            tiled(exps, tiles.rows, tiles.columns),
            *(slab.bias, self.targets, shift),
        )
        settings = dict(
            n=n,
            width=width,
            start=slab.start,
            exps_stride=0 if exps is None else exps.stride(0),
            H=size,
            BM=tiles.rows,
            BN=tiles.columns,
            BK=tiles.depth,
            TMA=tiles.tma,
            DOT="tf32" if uses_tf32() else "ieee",
            STORE=exps is not None,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **self._transform_arguments(slab.bias),
            **_OPTIONS,
        )
        return _Projection(operands, settings, row_tiles, column_tiles, programs)

    def _transform_arguments(self, bias: Tensor | None) -> dict[str, Any]:
        scale, cap = self.transform.scale, self.transform.softcap
        return {"scale": float(scale), "cap": float(cap or 1), "BIASED": bias is not None, "CAPPED": cap is not None}

    def _device(self) -> AbstractContextManager[Any]:
        # Triton launches on the current device, and a model split over several has its head on the last.
        return torch.cuda.device(self.hidden.device) if self.hidden.is_cuda else nullcontext()


@cache
def _chip(device: torch.device) -> tuple[tuple[int, int], int]:
    """The compute capability and the number of SMs. Triton's interpreter runs Hopper's choices on the CPU."""
    if device.type != "cuda":
        return (9, 0), 2
    properties = torch.cuda.get_device_properties(device)
    return (properties.major, properties.minor), properties.multi_processor_count


def _blocks(size: int, block: int) -> int:
    # On the host, triton.cdiv takes microseconds.
    return -(-size // block)
