"""Linear + log-softmax with its gradient, one slab of the vocabulary at a time.

With E = 2^(u - shift) over the others, the gradient of a row's log-prob in the projection is a multiple of
[E, own], where `own` stands in the target's column. Both gradients are then plain matrix products with E.
A frozen head takes E @ W in the forward pass and keeps no E. A trained head keeps the last slab's E and
computes the others again.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trl_fused.compat.autograd import fills_every_gradient
from trl_fused.compat.devices import runs_triton
from trl_fused.kernels.head.backend import LOG2E, Backend, RowState, Slab, matmul
from trl_fused.kernels.head.torch_backend import TorchBackend
from trl_fused.kernels.head.types import Detail, LogitTransform, TokenScores
from trl_fused.kernels.head.workspace import MIB, cut_vocabulary, default_workspace

_LN2 = math.log(2)
# fp16 has too little range for a shift chosen in advance, so it stores probabilities times 2^14, once they are known.
_FP16_EXPONENT = 14.0
_SPARE_COLUMNS = 64


def backend_for(device: torch.device) -> type[Backend]:
    if runs_triton(device):
        from trl_fused.kernels.head.triton_backend import TritonBackend

        return TritonBackend
    return TorchBackend


@torch.compiler.disable
def score_hidden(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    transform: LogitTransform = LogitTransform(),  # noqa: B008 (immutable)
    detail: Detail = Detail.LOGPS,
    workspace_mib: float | None = None,
    backend: type[Backend] | None = None,
    adds_to_grad: bool = False,
    rounded: Tensor | None = None,
) -> TokenScores:
    """Scores int64 `targets` [N] from `hidden` [N, H]. Never waits for the device, so the caller checks the targets.

    With `adds_to_grad`, the backward pass adds straight into `weight.grad` if there is one. That saves a buffer of the
    weight's size, but the weight's hooks and `torch.autograd.grad` don't see this gradient.
    `rounded` is the weight in autocast's dtype, if the caller has it.
    """
    kind = hidden.device.type
    precision = torch.promote_types(hidden.dtype, weight.dtype)
    if torch.is_autocast_enabled(kind):
        precision = torch.get_autocast_dtype(kind)
    if len(targets) == 0:
        # Every parameter still gets a gradient, which other ranks wait for.
        nothing = hidden.float().sum(1) + weight[:0].sum() + (0 if bias is None else bias[:0].sum())
        return TokenScores(nothing, *[nothing.detach()] * (0, 3, 4)[detail])
    rounded = rounded if rounded is not None and rounded.dtype == precision else None
    with torch.autocast(kind, enabled=False):
        settings = (
            transform,
            detail,
            precision,
            workspace_mib,
            backend or backend_for(hidden.device),
            adds_to_grad,
            rounded,
        )
        return TokenScores(*_Head.apply(hidden, weight, bias, targets, torch.is_grad_enabled(), *settings))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        differentiable: bool,
        transform: LogitTransform,
        detail: Detail,
        precision: torch.dtype,
        workspace_mib: float | None,
        backend_type: type[Backend],
        adds_to_grad: bool,
        rounded: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        backend = backend_type(hidden, targets, transform, precision)
        differentiable = differentiable and any(ctx.needs_input_grad[:3])
        trained = differentiable and any(ctx.needs_input_grad[1:3])
        workspace = default_workspace(trained * weight.numel()) if workspace_mib is None else workspace_mib * MIB
        operand = weight if rounded is None else rounded
        column_bytes = _column_bytes(backend, weight, operand, differentiable, trained)
        spans = cut_vocabulary(len(weight), backend.granule, column_bytes, workspace)
        stores = differentiable and backend.dtype != torch.float16
        buffer = _new_buffer(backend, spans) if stores else None

        target = backend.target_logits(weight, None if bias is None else bias.contiguous())
        state = RowState.start(target)
        for span in spans:
            slab = _slab(backend, operand, bias, span)
            exps = buffer[:, : len(span)] if buffer is not None and (not trained or span is spans[-1]) else None
            backend.scan(slab, state, detail, exps)
            if exps is not None and not trained:
                state.product = matmul(exps, slab.weight, add_to=state.product)

        scores, log_others = _summarize(state.totals, target, len(weight), detail)
        ctx.mark_non_differentiable(*(part for part in scores[1:] if part is not None))
        ctx.set_materialize_grads(False)
        if differentiable:
            shift = state.shift if stores else target - scores.logps * LOG2E - _FP16_EXPONENT
            others = torch.exp2(log_others - shift).float()
            own, factor = -others, -transform.scale / (others + torch.exp2(target - shift))
            if transform.softcap is not None:
                own *= 1 - (target / (transform.softcap * LOG2E)).square()
            # The parameters themselves, not casts or views: sharding engines refill them before the backward pass.
            ctx.save_for_backward(hidden, weight, bias, targets, shift, own, factor, state.product)
            ctx.kept = buffer if trained else None
            ctx.settings = (backend_type, transform, precision, spans, adds_to_grad, rounded)
        return tuple(scores)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 12
        hidden, weight, bias, targets, shift, own, factor, product = ctx.saved_tensors
        backend_type, transform, precision, spans, adds_to_grad, rounded = ctx.settings
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        adds_to_grad = adds_to_grad and fills_every_gradient()
        in_place = wants_weight and adds_to_grad and weight.is_leaf and weight.grad is not None
        weight_grad = weight.grad if in_place else weight.new_empty(weight.shape) if wants_weight else None
        bias_grad = bias.new_empty(bias.shape) if wants_bias else None
        with torch.autocast(hidden.device.type, enabled=False):
            backend = backend_type(hidden, targets, transform, precision)
            factor = factor * grad
            if product is None:
                # The buffer is overwritten below, so a second backward pass computes every slab again.
                buffer, ctx.kept = ctx.kept, None
                kept = spans[-1] if buffer is not None else None
                buffer = _new_buffer(backend, spans) if buffer is None else buffer
                grads = _ParameterGrads(backend, factor, own, weight_grad, bias_grad, in_place)
                for span in reversed(spans):
                    slab, exps = (
                        _slab(backend, weight if rounded is None else rounded, bias, span),
                        buffer[:, : len(span)],
                    )
                    if span is not kept:
                        backend.exponentiate(slab, shift, exps)
                    if wants_hidden:
                        product = matmul(exps, slab.weight, add_to=product)
                    grads.fill(span, buffer)
                del buffer, exps, grads
            hidden_grad = backend.hidden_grad(product, weight, own, factor, hidden.dtype) if wants_hidden else None
        return hidden_grad, None if in_place else weight_grad, bias_grad, *[None] * 9


class _ParameterGrads:
    """Fills the gradients of the weight and the bias, slab by slab. With `adds`, the weight's is added to."""

    def __init__(
        self, backend: Backend, factor: Tensor, own: Tensor, weight: Tensor | None, bias: Tensor | None, adds: bool
    ) -> None:
        self.targets, self.own = backend.targets[:, None], own.to(backend.dtype)[:, None]
        self.weight, self.bias, self.adds = weight, bias, adds
        # In fp16 the rows' factors are brought into range, and the products scaled back in float32.
        self.unit = factor.abs().amax().clamp(min=1e-30) if backend.dtype == torch.float16 else None
        factor = (factor if self.unit is None else factor / self.unit)[:, None]
        self.factor = factor.to(backend.dtype)
        if weight is not None:
            self.hidden = torch.mul(backend.hidden, factor, out=torch.empty_like(backend.hidden))

    def fill(self, span: range, buffer: Tensor) -> None:
        # Targets of other slabs land in the spare column.
        inside = (self.targets >= span.start) & (self.targets < span.stop)
        buffer.scatter_(1, torch.where(inside, self.targets - span.start, buffer.shape[1] - 1), self.own)
        exps = buffer[:, : len(span)].t()
        if self.weight is not None:
            self._multiply(exps, self.hidden, self.weight[span.start : span.stop], self.adds)
        if self.bias is not None:
            self._multiply(exps, self.factor, self.bias[span.start : span.stop, None], False)

    def _multiply(self, left: Tensor, right: Tensor, out: Tensor, adds: bool) -> None:
        if self.unit is None and out.dtype == left.dtype:
            out.addmm_(left, right, beta=int(adds))
            return
        if self.unit is None and adds and out.dtype == torch.float32:
            matmul(left, right, add_to=out)
            return
        product = matmul(left, right) if self.unit is None else matmul(left, right).mul_(self.unit)
        (out.add_ if adds else out.copy_)(product)


def _slab(backend: Backend, weight: Tensor, bias: Tensor | None, span: range) -> Slab:
    rows = slice(span.start, span.stop)
    return Slab(span.start, backend.operand(weight[rows]), None if bias is None else bias[rows].contiguous())


def _column_bytes(backend: Backend, weight: Tensor, operand: Tensor, differentiable: bool, trained: bool) -> float:
    """What one more column adds to a slab: tile totals, exponentials, and copies of its weight and gradient."""
    (n, size), itemsize = backend.hidden.shape, backend.dtype.itemsize
    cast, is_other = (each.dtype != backend.dtype or each.dtype != backend.precision for each in (operand, weight))
    widened = trained and (is_other or backend.dtype == torch.float16)
    return n / 8 + differentiable * n * itemsize + size * (cast * itemsize + widened * 4)


def _new_buffer(backend: Backend, spans: list[range]) -> Tensor:
    width = -(-max(map(len, spans)) // backend.granule) * backend.granule
    return backend.hidden.new_empty(len(backend.hidden), width + _SPARE_COLUMNS)


def _summarize(totals: Tensor, target: Tensor, vocab_size: int, detail: Detail) -> tuple[TokenScores, Tensor]:
    """The scores, and log2 of the others' mass."""
    top, mass, moment, total, squares = totals
    base = top.ceil()
    log_others = base + mass.log2()
    logps = torch.nn.functional.logsigmoid((target - log_others) * _LN2)
    if detail == Detail.LOGPS:
        return TokenScores(logps.float()), log_others
    log_base = (base - target) * _LN2 + logps  # the log-prob that a logit of `base` would have
    entropy = torch.expm1(logps) * (log_base + moment / mass * _LN2) - logps.exp() * logps
    collision = torch.logaddexp(2 * logps, squares.log() + 2 * log_base) if detail == Detail.COLLISION else None
    scores = TokenScores(logps, entropy, total * (_LN2 / vocab_size), target > top, collision)
    return scores.map(Tensor.float), log_others
