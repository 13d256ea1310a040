"""Launches the gating that takes adapters' products too. Importing this needs Triton."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_fused.kernels.layer import adapted_kernels, functions

FORWARD_TILES = {"ROWS": 16, "COLUMNS": 128, "num_warps": 4}
BACKWARD_TILES = {"ROWS": 32, "COLUMNS": 64, "STAGES": 3, "num_warps": 4}
SPLITS = 4  # of the rows, in the backward pass. Each has sums of its own, so their order is fixed.


class AdaptedGating(NamedTuple):
    """activation(gate + gate_reduced gate_b^T) * (up + up_reduced up_b^T), in half precision."""

    activation: str
    gate: Tensor  # [N, wide]
    up: Tensor
    gate_reduced: Tensor  # [N, rank]
    up_reduced: Tensor
    gate_b: Tensor  # [wide, rank]
    up_b: Tensor

    def forward(self) -> Tensor:
        out, down = self.gate.new_empty(self.gate.shape), -(-len(self.gate) // FORWARD_TILES["ROWS"])
        self._launch(adapted_kernels.adapted_gating, down, FORWARD_TILES, out)
        return out

    def backward(self, grad: Tensor, reduced_grad: Tensor, down_a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The result's gradient is `grad + reduced_grad down_a`, and `grad` becomes that of up.

        Returns the gate's gradient, and in float32 those of `gate_b`, `up_b` and `down_a`.
        """
        gate_grad, sums = torch.empty_like(grad), grad.new_empty(SPLITS, 3, *self.gate_b.shape, dtype=torch.float32)
        tensors = (grad, reduced_grad, down_a.contiguous(), gate_grad, sums)
        self._launch(adapted_kernels.adapted_gating_backward, SPLITS, BACKWARD_TILES, *tensors)
        of_gate, of_up, of_down = sums.sum(0)
        return gate_grad, of_gate, of_up, of_down.t()

    def _launch(self, kernel: Any, down: int, tiles: dict[str, int], *more: Tensor) -> None:
        width, rank = self.gate_b.shape
        shapes = {"WIDTH": width, "RANK": rank, "RANKS": max(16, functions.power_of_two(rank)), **tiles}
        programs, is_gelu = down * -(-width // tiles["COLUMNS"]), self.activation == "gelu_tanh"
        own = (each.contiguous() for each in self[1:])
        functions.launch(kernel, programs, *own, *more, len(self.gate), GELU=is_gelu, **shapes)
