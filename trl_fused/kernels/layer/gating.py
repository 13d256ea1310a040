"""activation(gate) * up and its gradient in PyTorch: the plain twin of `functions.TritonGating`."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu


@dataclass(frozen=True)
class Gating:
    """Tensors are contiguous, and of one shape and dtype."""

    activation: str  # "silu" or "gelu_tanh"
    takes_adapters: ClassVar[bool] = False  # whether `adapted.AdaptedGating` can stand in for it

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._activate(gate).mul_(up)

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor, up_grad: Tensor, product: Tensor | None) -> Tensor:
        """Returns the gate's gradient. Fills `up_grad`, which may be `grad`, and `product` with `forward`'s result."""
        if self.activation == "silu":
            gate_grad = torch.ops.aten.silu_backward(grad * up, gate)
        else:
            gate_grad = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
        activated = self._activate(gate)
        torch.mul(grad, activated, out=up_grad)
        if product is not None:
            torch.mul(activated, up, out=product)
        return gate_grad

    def _activate(self, gate: Tensor) -> Tensor:
        return silu(gate) if self.activation == "silu" else gelu(gate, approximate="tanh")
