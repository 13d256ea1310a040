"""down(activation(gate(x)) * up(x)) as one autograd function that works in tiles of tokens, on every device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trl_fused.compat.linears import Projection
from trl_fused.kernels.layer.gating import Gating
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

_TILE_ELEMENTS = 2**26  # of a wide tensor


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

    def tiles(self, tensor: Tensor) -> tuple[Tensor, ...]:
        rows, size = as_rows(tensor), self.tile_tokens or max(1, _TILE_ELEMENTS // self.gate.width // 128) * 128
        return (rows,) if rows.shape[0] <= size else rows.split(size)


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
        products = _products(mlp, _cast_factors(mlp) if mlp.lean else saved[:6], grad.dtype, len(tiles) > 1 or mlp.lean)
        gradients = [
            ProjectionGradients(projection, ctx.needs_input_grad[start : start + 4], mlp.adds_to_grad, len(tiles) > 1)
            for projection, start in zip(mlp.projections, (2, 6, 10), strict=True)
        ]
        for index, (tile, grad_tile, target) in enumerate(zip(tiles, grad_tiles, targets, strict=True)):
            kept = None if mlp.lean else _Activations(*saved[6 + 5 * index : 11 + 5 * index])
            _backward_tile(mlp.gating, products, gradients, tile, kept, grad_tile, target)
        return states_grad, None, *(each for part in gradients for each in part.finish())


def _new_output(mlp: GatedMLP, states: Tensor) -> Tensor:
    return states.new_empty(*states.shape[:-1], mlp.down.width)


def _cast_factors(mlp: GatedMLP) -> Factors:
    return [factor for projection in mlp.projections for factor in cast_factors(projection, mlp.autocast)]


def _products(mlp: GatedMLP, factors: Factors, dtype: torch.dtype, reused: bool) -> list[Products]:
    return [Products(each, factors[2 * i : 2 * i + 2], dtype, reused) for i, each in enumerate(mlp.projections)]


def _widen(products: list[Products], states: Tensor) -> _Activations:
    gate, up = (states.new_empty(states.shape[0], each.projection.width) for each in products[:2])
    return _Activations(gate, up, products[0].forward(states, gate), products[1].forward(states, up))


def _forward(mlp: GatedMLP, states: Tensor, factors: Factors, out: Tensor, keep: bool) -> list[_Activations]:
    tiles, kept = mlp.tiles(states), []
    products = _products(mlp, factors, states.dtype, len(tiles) > 1)
    for tile, out_tile in zip(tiles, mlp.tiles(out.detach()), strict=True):
        wide = _widen(products, tile)
        down_reduced = products[2].forward(mlp.gating.forward(wide.gate, wide.up), out_tile)
        if keep:
            kept.append(wide._replace(down_reduced=down_reduced))
        del wide  # before the next tile's is allocated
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
    product = torch.empty_like(wide_grad) if down.weight or down.lora_a or down.lora_b else None
    gate_grad = gating.backward(wide_grad, gate.contiguous(), up.contiguous(), wide_grad, product)
    if kept is None and product is not None and down.lora_b:
        down_reduced = products[2].reduce(product)
    down.add(grad, product, down_reduced, down_reduced_grad)
    del gate, up, product
    gradients[0].add(gate_grad, states, gate_reduced, products[0].backward(gate_grad, states_grad))
    gradients[1].add(wide_grad, states, up_reduced, products[1].backward(wide_grad, states_grad, add=True))
