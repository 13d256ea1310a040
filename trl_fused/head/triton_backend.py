"""Launches the head's Triton kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trl_fused.head import kernels
from trl_fused.head.backend import Backend, RowState, Slab
from trl_fused.head.tiles import choose_tiles
from trl_fused.head.types import Detail

_PARTS = {Detail.LOGPS: 2, Detail.METRICS: 4, Detail.COLLISION: 5}
_TRITON_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_OPTIONS = {"enable_fp_fusion": True}  # Triton's default differs between releases
_ROW_BLOCK = 1024
_FOLD_ROWS = 16
_REPAIR_PROGRAMS = 4  # per row tile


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
        n, size = self.hidden.shape
        parts = self._project(slab, state.shift, exps, _PARTS[detail])
        raised = self.hidden.new_empty(n, dtype=torch.int32)
        with self._device():
            kernels.fold[(triton.cdiv(n, _FOLD_ROWS),)](
                *(parts, state.totals, state.shift, raised, state.product, n, len(parts)),
                H=size,
                PARTS=_PARTS[detail],
                RESCALE=state.product is not None,
                ROWS=_FOLD_ROWS,
                TILES=64,
                **_OPTIONS,
            )
        if exps is not None:
            self._project(slab, state.shift, exps, raised=raised)

    def exponentiate(self, slab: Slab, shift: Tensor, exps: Tensor) -> None:
        self._project(slab, shift, exps)

    def hidden_grad(self, product: Tensor, weight: Tensor, own: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        n, size = product.shape
        out = torch.empty_like(product, dtype=dtype)
        with self._device():
            kernels.hidden_grad[(n, triton.cdiv(size, _ROW_BLOCK))](
                *(product, weight, self.targets, own, factor, out, *weight.stride()),
                H=size,
                BLOCK=_ROW_BLOCK,
                PRECISION=_TRITON_TYPES[self.precision],
                **_OPTIONS,
            )
        return out

    def _project(
        self, slab: Slab, shift: Tensor, exps: Tensor | None, part_count: int = 0, raised: Tensor | None = None
    ) -> Tensor:
        """Returns the totals of each tile, [column tiles, part_count, N]."""
        (n, size), width = self.hidden.shape, len(slab.weight)
        # Triton's interpreter runs Hopper's choices on the CPU.
        capability = torch.cuda.get_device_capability(self.hidden.device) if self.hidden.is_cuda else (9, 0)
        aligned = size % 8 == 0 and self.hidden.data_ptr() % 16 == 0 and slab.weight.data_ptr() % 16 == 0
        tiles = choose_tiles(capability, self.dtype.itemsize, aligned)
        row_tiles, column_tiles = triton.cdiv(n, tiles.rows), triton.cdiv(width, tiles.columns)
        parts = self.hidden.new_empty(column_tiles, part_count, n, dtype=torch.float32)

        def tiled(tensor: Tensor | None, *block: int) -> Any:
            return TensorDescriptor.from_tensor(tensor, list(block)) if tiles.tma and tensor is not None else tensor

        programs = row_tiles * column_tiles
        if tiles.tma:
            programs = min(programs, self._processors())
        grid = (programs,) if raised is None else (row_tiles, _REPAIR_PROGRAMS)
        with self._device():
            kernels.project[grid](
                tiled(self.hidden, tiles.rows, tiles.depth),
                tiled(slab.weight, tiles.columns, tiles.depth),
                tiled(exps, tiles.rows, tiles.columns),
                *(slab.bias, self.targets, shift, parts if part_count else None, raised, n, width, slab.start),
                exps_stride=0 if exps is None else exps.stride(0),
                H=size,
                BM=tiles.rows,
                BN=tiles.columns,
                BK=tiles.depth,
                TMA=tiles.tma,
                DOT="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
                PARTS=part_count,
                STORE=exps is not None,
                REPAIR=raised is not None,
                num_warps=tiles.warps,
                num_stages=tiles.stages,
                **self._transform_arguments(slab.bias),
                **_OPTIONS,
            )
        return parts

    def _transform_arguments(self, bias: Tensor | None) -> dict[str, Any]:
        scale, cap = self.transform.scale, self.transform.softcap
        return {"scale": float(scale), "cap": float(cap or 1), "BIASED": bias is not None, "CAPPED": cap is not None}

    def _processors(self) -> int:
        device = self.hidden.device
        return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2

    def _device(self) -> AbstractContextManager[Any]:
        # Triton launches on the current device, and a model split over several has its head on the last.
        return torch.cuda.device(self.hidden.device) if self.hidden.is_cuda else nullcontext()
