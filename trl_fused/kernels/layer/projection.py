"""The matrix products of a linear layer with its LoRA adapter, forward and backward, on N tokens at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_fused.compat.linears import Projection
from trl_fused.compat.modules import edits_of
from trl_fused.kernels.layer.gradient import ParameterGradient, product

Factors = Sequence[Tensor | None]  # LoRA's A and B, in the dtype that they multiply in


def cast_factors(projection: Projection, autocast: torch.dtype | None) -> Factors:
    """Without autocast an adapter works in its own dtype, as in PEFT."""
    lora_a, lora_b = projection.lora_a, projection.lora_b
    if lora_a is None or lora_b is None or autocast is None:
        return lora_a, lora_b
    return projection.cast(lora_a, autocast), projection.cast(lora_b, autocast)


def is_trained(projection: Projection) -> bool:
    return any(each is not None and each.requires_grad for each in projection.parameters)


def edits(*projections: Projection) -> list[int]:
    return [edits_of(each) for projection in projections for each in projection.parameters if each is not None]


def check_unedited(before: list[int], *projections: Projection) -> None:
    """Autograd checks saved tensors only, and parameters aren't among them: hooks would copy or offload them."""
    if edits(*projections) != before:
        raise RuntimeError("A linear layer's parameter was changed in place between the forward and backward passes.")


class Products:
    """Lasts for one forward or one backward call. If `reused`, it casts or dequantizes the weight only once."""

    def __init__(self, projection: Projection, factors: Factors, dtype: torch.dtype, reused: bool = False) -> None:
        self.projection, self.dtype, self.reused = projection, dtype, reused
        self.lora_a, self.lora_b = factors
        self._weight: Tensor | None = None

    def reduce(self, states: Tensor) -> Tensor | None:
        """scale * states A^T, [N, rank]."""
        if self.lora_a is None:
            return None
        return product(states.to(self.lora_a.dtype), self.lora_a.t(), self.projection.scale)

    def forward(self, states: Tensor, out: Tensor) -> Tensor | None:
        """Fills `out` [N, out] from `states` [N, in], and returns `reduce(states)`."""
        # The same product whether the adapter is on or off, so a reference ties with B = 0.
        self.base(states, out)
        reduced = self.reduce(states)
        if reduced is not None and self.lora_b is not None:
            _add(out, reduced, self.lora_b.t())
        return reduced

    def base(self, states: Tensor, out: Tensor) -> None:
        """Without the adapter."""
        weight, bias = self.weight().t(), self.projection.bias
        if bias is None:
            out.addmm_(states, weight, beta=0)
        else:
            torch.addmm(self.projection.cast(bias, self.dtype), states, weight, out=out)

    def backward(self, grad: Tensor, states_grad: Tensor | None, add: bool = False) -> Tensor | None:
        """Fills `states_grad` [N, in], or adds to it. Returns the gradient of states A^T, [N, rank]."""
        reduced_grad = None
        if self.lora_b is not None:
            reduced_grad = product(grad.to(self.lora_b.dtype), self.lora_b, self.projection.scale)
        if states_grad is None:
            return reduced_grad
        if reduced_grad is not None and self.lora_a is not None:
            # First, so that the large product reads it on its way.
            (_add if add else _write)(states_grad, reduced_grad, self.lora_a)
            add = True
        states_grad.addmm_(grad, self.weight(), beta=int(add))
        return reduced_grad

    def weight(self) -> Tensor:
        if self._weight is not None:
            return self._weight
        dequantize = self.projection.dequantize
        weight = self.projection.weight if dequantize is None else dequantize()
        assert weight is not None
        weight = self.projection.cast(weight, self.dtype)
        if self.reused:
            self._weight = weight
        return weight


class ProjectionGradients:
    """The gradients of those among `projection.parameters` that are `needed`."""

    def __init__(self, projection: Projection, needed: Sequence[bool], adds_to_grad: bool, tiled: bool = False) -> None:
        self.weight, self.bias, self.lora_a, self.lora_b = (
            ParameterGradient(parameter, adds_to_grad, tiled) if need and parameter is not None else None
            for parameter, need in zip(projection.parameters, needed, strict=True)
        )

    def add(self, grad: Tensor, states: Tensor | None, reduced: Tensor | None, reduced_grad: Tensor | None) -> None:
        if self.weight:
            assert states is not None
            self.weight.add_product(grad.t(), states)
        if self.bias:
            self.bias.add_rows(grad)
        if self.lora_a:
            assert states is not None and reduced_grad is not None
            self.lora_a.add_product(reduced_grad.t(), states.to(reduced_grad.dtype))
        if self.lora_b:
            assert reduced is not None
            self.lora_b.add_product(grad.to(reduced.dtype).t(), reduced)

    def finish(self) -> list[Tensor | None]:
        return [each.finish() if each else None for each in (self.weight, self.bias, self.lora_a, self.lora_b)]


def as_rows(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor [..., width] as [N, width]."""
    return tensor.view(-1, tensor.shape[-1])


def _write(out: Tensor, left: Tensor, right: Tensor) -> None:
    out.addmm_(left, right, beta=0) if left.dtype == out.dtype else out.copy_(product(left, right))


def _add(out: Tensor, left: Tensor, right: Tensor) -> None:
    out.addmm_(left, right) if left.dtype == out.dtype else out.add_(product(left, right))
