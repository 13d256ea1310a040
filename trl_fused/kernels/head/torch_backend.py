"""The head in PyTorch, for the CPU and for devices that the Triton kernels don't serve."""

from collections.abc import Iterator

import torch
from torch import Tensor

from trl_fused.kernels.head.backend import HEADROOM, LOG2E, MASKED, Backend, RowState, Slab, matmul
from trl_fused.kernels.head.types import Detail, LogitTransform

# Exponents are cut off here. Smaller terms change no sum, and denormal numbers slow a CPU tenfold.
_NEGLIGIBLE = -100.0
_GRANULE, _LOGITS_ON_A_GPU = 1024, 2**25  # at a time: with fewer, the GPU waits for the host


class TorchBackend(Backend):
    name = "pytorch"

    def __init__(self, hidden: Tensor, targets: Tensor, transform: LogitTransform, precision: torch.dtype) -> None:
        super().__init__(hidden, targets, transform, precision)
        self.granule = _GRANULE * (1 if hidden.is_cpu else max(1, _LOGITS_ON_A_GPU // (_GRANULE * len(hidden))))

    def storage_dtype(self, precision: torch.dtype, device: torch.device) -> torch.dtype:
        # Only CUDA multiplies half-precision matrices into float32, and bf16 only from Ampere on.
        native = device.type == "cuda" and (
            precision == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8
        )
        return precision if native else torch.float32

    def target_logits(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        projection = (self.hidden.float() * self.operand(weight[self.targets])).sum(1)
        return self.transform(projection if bias is None else projection + bias[self.targets].float()) * LOG2E

    def scan(self, slab: Slab, state: RowState, detail: Detail, exps: Tensor | None) -> None:
        top, mass, moment, total, squares = state.totals
        for columns, logits in self._blocks(slab):
            if detail >= Detail.METRICS:
                total += logits.sum(1)
            slope = self._slope(logits) if exps is not None else None
            self._mask_target(logits, slab.start + columns.start)
            before = top.ceil()
            top.copy_(torch.maximum(top, logits.amax(1).to(top.dtype)))
            base = top.ceil()
            decay = torch.exp2(before - base)
            powers = _exp2(logits.sub_(base.float()[:, None]))
            if detail >= Detail.METRICS:
                moment.add_(mass * (before - base)).mul_(decay).add_((powers * logits).sum(1))
            if detail == Detail.COLLISION:
                squares.mul_(decay.square()).add_(powers.square().sum(1))
            mass.mul_(decay).add_(powers.sum(1))

            shift = torch.where(top.float() - state.shift > HEADROOM, top.float(), state.shift)
            # Reading the answer costs a sync on an accelerator, so there the rescaling always runs.
            if shift.device.type != "cpu" or not torch.equal(shift, state.shift):
                for stored in (state.product, None if exps is None else exps[:, : columns.start]):
                    if stored is not None:
                        stored.mul_(torch.exp2(state.shift - shift)[:, None])
            state.shift = shift
            if exps is not None:
                powers.mul_(torch.exp2(base.float() - shift)[:, None])
                exps[:, columns] = powers if slope is None else powers.mul_(slope)

    def exponentiate(self, slab: Slab, shift: Tensor, exps: Tensor) -> None:
        for columns, logits in self._blocks(slab):
            slope = self._slope(logits)
            self._mask_target(logits, slab.start + columns.start)
            powers = _exp2(logits.sub_(shift[:, None]))
            exps[:, columns] = powers if slope is None else powers.mul_(slope)

    def hidden_grad(self, product: Tensor, weight: Tensor, own: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.addcmul(product, own[:, None], self.operand(weight[self.targets])).mul_(factor[:, None]).to(dtype)

    def _blocks(self, slab: Slab) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(slab.weight), self.granule):
            columns = slice(start, start + self.granule)
            projection = matmul(self.hidden, slab.weight[columns].t())
            if slab.bias is None:
                yield columns, self.transform(projection).mul_(LOG2E)
            else:
                yield columns, self.transform(projection.add_(slab.bias[columns])).mul_(LOG2E).clamp_(min=MASKED)

    def _slope(self, logits: Tensor) -> Tensor | None:
        cap = self.transform.softcap
        return None if cap is None else 1 - (logits / (cap * LOG2E)).square()

    def _mask_target(self, logits: Tensor, start: int) -> None:
        column = (self.targets - start)[:, None]
        inside = column.clamp(0, logits.shape[1] - 1)
        logits.scatter_(1, inside, logits.gather(1, inside).masked_fill_(column == inside, MASKED))


def _exp2(exponents: Tensor) -> Tensor:
    if not exponents.is_cpu:
        return exponents.exp2()
    return torch.threshold_(exponents.clamp(min=_NEGLIGIBLE - 1).exp2_(), 2.0**_NEGLIGIBLE, 0.0)
