"""down(activation(gate(x)) * up(x)) as one autograd function that works in tiles of tokens, on every device."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trl_fused.compat.linears import Projection
from trl_fused.kernels.layer.gating import Gating
from trl_fused.kernels.layer.gradient import product
from trl_fused.kernels.layer.projection import (
    Factors,
    Products,
    ProjectionGradients,
    as_rows,
    cast_factors,
    check_unedited,
    edits,
    is_trained,
)

if TYPE_CHECKING:
    from trl_fused.kernels.layer.adapted import AdaptedGating

_TILE_ELEMENTS = 2**26  # of a wide tensor
_MOST_RANK = 64  # whose sums a program of the gating has registers for


@dataclass(frozen=True)
class GatedMLP:
    """The tiles depend on neither `lean` nor the need for gradients, so a policy rounds as its reference does."""

    gate: Projection
    up: Projection
    down: Projection
    gating: Gating
    autocast: torch.dtype | None = None
    adds_to_grad: bool = False
    lean: bool = False  # keep only the input, and compute gate and up again in the backward pass
    tile_tokens: int | None = None

    def __call__(self, states: Tensor) -> Tensor:
        """[..., H] to [..., H], in `autocast`'s dtype or else in that of the states."""
        states = states.to(self.autocast or states.dtype).contiguous()
        if torch.is_grad_enabled() and (states.requires_grad or any(map(is_trained, self.projections))):
            out = _MLP.apply(states, self, *(each for part in self.projections for each in part.parameters))
            if not self.lean:
                return out
        else:
            out = _new_output(self, states)
        # A checkpoint's recomputation stops once the last tensor is saved, which for a function is when `apply`
        # returns. Where the MLP ends a layer, the recomputation therefore never gets here.
        with torch.no_grad():
            _forward(self, states, _cast_factors(self), out, keep=False)
        return out

    @property
    def projections(self) -> tuple[Projection, Projection, Projection]:
        return self.gate, self.up, self.down

    def folds_adapters(self, factors: Factors, dtype: torch.dtype) -> bool:
        """Whether the gating takes their products on the wide side. Gate and up are then kept without their terms."""
        if not (self.gating.takes_adapters and dtype.itemsize == 2):
            return False
        if not all(each is not None and each.dtype == dtype for each in factors):
            return False
        ranks = {len(each) for each in factors[::2] if each is not None}
        bases = (each for projection in self.projections for each in projection.parameters[:2] if each is not None)
        return len(ranks) == 1 and ranks.pop() <= _MOST_RANK and not any(each.requires_grad for each in bases)

    def tiles(self, tensor: Tensor) -> tuple[Tensor, ...]:
        rows, size = as_rows(tensor), self.tile_tokens or max(1, _TILE_ELEMENTS // self.gate.width // 128) * 128
        # Tiles sum their weights' gradients in float32, which two of them don't save enough memory to pay for.
        return (rows,) if rows.shape[0] <= size * (1 if self.tile_tokens else 2) else rows.split(size)


class _Activations(NamedTuple):
    """Of a tile of N tokens."""

    gate: Tensor  # [N, wide]
    up: Tensor  # [N, wide]
    gate_reduced: Tensor | None  # [N, rank], with an adapter
    up_reduced: Tensor | None
    down_reduced: Tensor | None = None


class _MLP(torch.autograd.Function):
    """If the MLP is lean, the output is left for the caller to fill."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, mlp: GatedMLP, *parameters: Tensor | None) -> Tensor:
        ctx.mlp, ctx.edits, out = mlp, edits(*mlp.projections), _new_output(mlp, states)
        if mlp.lean:
            ctx.save_for_backward(states)
        else:
            factors = _cast_factors(mlp)
            ctx.folded = mlp.folds_adapters(factors, states.dtype)
            kept = _forward(mlp, states, factors, out, keep=True)
            ctx.save_for_backward(states, *factors, *(each for tile in kept for each in tile))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mlp, (states, *saved) = ctx.mlp, ctx.saved_tensors
        check_unedited(ctx.edits, *mlp.projections)
        tiles, grad_tiles = mlp.tiles(states.contiguous()), mlp.tiles(grad.contiguous())
        states_grad = grad.new_empty(states.shape) if ctx.needs_input_grad[0] else None
        targets = [None] * len(tiles) if states_grad is None else mlp.tiles(states_grad)
        factors = _cast_factors(mlp) if mlp.lean else saved[:6]
        products = _products(mlp, factors, grad.dtype, len(tiles) > 1 or mlp.lean)
        folded = mlp.folds_adapters(factors, grad.dtype) if mlp.lean else ctx.folded
        backward_tile = _backward_folded_tile if folded else _backward_tile
        gradients = [
            ProjectionGradients(projection, ctx.needs_input_grad[start : start + 4], mlp.adds_to_grad, len(tiles) > 1)
            for projection, start in zip(mlp.projections, (2, 6, 10), strict=True)
        ]
        for index, (tile, grad_tile, target) in enumerate(zip(tiles, grad_tiles, targets, strict=True)):
            kept = None if mlp.lean else _Activations(*saved[6 + 5 * index : 11 + 5 * index])
            backward_tile(mlp.gating, products, gradients, tile, kept, grad_tile, target)
        return states_grad, None, *(each for part in gradients for each in part.finish())


def _new_output(mlp: GatedMLP, states: Tensor) -> Tensor:
    return states.new_empty(*states.shape[:-1], mlp.down.width)


def _cast_factors(mlp: GatedMLP) -> Factors:
    return [factor for projection in mlp.projections for factor in cast_factors(projection, mlp.autocast)]


def _products(mlp: GatedMLP, factors: Factors, dtype: torch.dtype, reused: bool) -> list[Products]:
    return [Products(each, factors[2 * i : 2 * i + 2], dtype, reused) for i, each in enumerate(mlp.projections)]


def _widen(products: list[Products], states: Tensor, folded: bool = False) -> _Activations:
    gate, up = (states.new_empty(states.shape[0], each.projection.width) for each in products[:2])
    if not folded:
        return _Activations(gate, up, products[0].forward(states, gate), products[1].forward(states, up))
    products[0].base(states, gate)
    products[1].base(states, up)
    return _Activations(gate, up, products[0].reduce(states), products[1].reduce(states))


def _adapted(gating: Gating, products: list[Products], wide: _Activations) -> "AdaptedGating":
    from trl_fused.kernels.layer.adapted import AdaptedGating

    return AdaptedGating._make((gating.activation, *wide[:4], products[0].lora_b, products[1].lora_b))


def _forward(mlp: GatedMLP, states: Tensor, factors: Factors, out: Tensor, keep: bool) -> list[_Activations]:
    tiles, kept = mlp.tiles(states), []
    products, folded = _products(mlp, factors, states.dtype, len(tiles) > 1), mlp.folds_adapters(factors, states.dtype)
    for tile, out_tile in zip(tiles, mlp.tiles(out.detach()), strict=True):
        wide = _widen(products, tile, folded)
        gated = _adapted(mlp.gating, products, wide).forward() if folded else mlp.gating.forward(wide.gate, wide.up)
        down_reduced = products[2].forward(gated, out_tile)
        if keep:
            kept.append(wide._replace(down_reduced=down_reduced))
        del wide, gated  # before the next tile's are allocated
    return kept


def _backward_tile(
    gating: Gating,
    products: list[Products],
    gradients: list[ProjectionGradients],
    states: Tensor,  # [N, H]
    kept: _Activations | None,
    grad: Tensor,  # [N, H]
    states_grad: Tensor | None,  # [N, H], to fill
) -> None:
    gate, up, gate_reduced, up_reduced, down_reduced = kept or _widen(products, states)
    down = gradients[2]
    wide_grad = gate.new_empty(gate.shape)  # of the product, and then of up
    down_reduced_grad = products[2].backward(grad, wide_grad)
    gated = torch.empty_like(wide_grad) if down.weight or down.lora_a or down.lora_b else None
    gate_grad = gating.backward(wide_grad, gate.contiguous(), up.contiguous(), wide_grad, gated)
    if kept is None and gated is not None and down.lora_b:
        down_reduced = products[2].reduce(gated)
    down.add(grad, gated, down_reduced, down_reduced_grad)
    del gate, up, gated
    gradients[0].add(gate_grad, states, gate_reduced, products[0].backward(gate_grad, states_grad))
    gradients[1].add(wide_grad, states, up_reduced, products[1].backward(wide_grad, states_grad, add=True))


def _backward_folded_tile(
    gating: Gating,
    products: list[Products],
    gradients: list[ProjectionGradients],
    states: Tensor,
    kept: _Activations | None,
    grad: Tensor,
    states_grad: Tensor | None,
) -> None:
    wide = kept or _widen(products, states, folded=True)
    gated, down = _adapted(gating, products, wide), products[2]
    down_reduced = down.reduce(gated.forward()) if kept is None else kept.down_reduced
    up_grad, down_reduced_grad = product(grad, down.weight()), down.backward(grad, None)
    assert down_reduced is not None and down_reduced_grad is not None and down.lora_a is not None
    gate_grad, *sums = gated.backward(up_grad, down_reduced_grad, down.lora_a)
    del wide, gated
    for gradient, term in zip((gradients[0].lora_b, gradients[1].lora_b, gradients[2].lora_a), sums, strict=True):
        if gradient:
            gradient.add(term)
    if gradients[2].lora_b:
        gradients[2].lora_b.add_product(grad.t(), down_reduced)
    for index, wide_grad in enumerate((gate_grad, up_grad)):
        reduced_grad = products[index].backward(wide_grad, states_grad, add=index > 0)
        if (gradient := gradients[index].lora_a) and reduced_grad is not None:
            gradient.add_product(reduced_grad.t(), states)
