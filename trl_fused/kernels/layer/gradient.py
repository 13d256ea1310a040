"""Where the gradient of a parameter goes: into its `.grad` in place, or back to autograd."""

from collections.abc import Callable

import torch
from torch import Tensor

from trl_fused.compat.autograd import fills_every_gradient
from trl_fused.compat.devices import runs_triton
from trl_fused.compat.modules import has_gradient_hooks
from trl_fused.kernels.head.backend import matmul

_MOST_ROWS = 8192  # for the kernel, which doesn't split a column among programs


class ParameterGradient:
    """One parameter's gradient in one call of `backward`. If `tiled`, it is the sum of several terms.

    With `adds_to_grad` it goes into a `.grad` that exists, which spares a temporary and a pass over both. Autograd then
    gets None, so the caller reduces the gradients over processes. A parameter with hooks on its gradient is left to
    autograd, as is each in `torch.autograd.grad`.
    """

    def __init__(self, parameter: Tensor, adds_to_grad: bool, tiled: bool = False) -> None:
        self.parameter, self.tiled = parameter, tiled
        takes = adds_to_grad and parameter.is_leaf and not has_gradient_hooks(parameter) and fills_every_gradient()
        self.target = parameter.grad if takes else None
        self.total: Tensor | None = None

    def add_product(self, left: Tensor, right: Tensor) -> None:
        if not self.tiled and self.target is None and left.dtype == self.parameter.dtype:
            self.total = product(left, right)
        else:
            self._add(_add_product, left, right)

    def add(self, term: Tensor) -> None:
        self._add(Tensor.add_, term)

    def add_rows(self, rows: Tensor) -> None:
        """Adds the sum of `rows` [N, width] to the gradient of a vector."""
        self._add(_add_rows, rows)

    def finish(self) -> Tensor | None:
        """What autograd gets."""
        if self.total is None:
            return None
        if self.target is None:
            return self.total.to(self.parameter.dtype)
        self.target.add_(self.total)
        return None

    def _add(self, add: Callable[..., object], *tensors: Tensor) -> None:
        # Tiles are summed in float32, so that a long row rounds no more often than a short one.
        if self.target is not None and (self.target.dtype == torch.float32 or not self.tiled):
            add(self.target, *tensors)
            return
        if self.total is None:
            self.total = tensors[0].new_zeros(self.parameter.shape, dtype=torch.float32)
        add(self.total, *tensors)


def product(left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """scale * left @ right in the operands' dtype: autocast leaves operations in place alone."""
    return left.new_empty(left.shape[0], right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.dtype == torch.float32:
        matmul(left, right, add_to=total)
    else:
        total.add_(product(left, right))


def _add_rows(total: Tensor, rows: Tensor) -> None:
    if runs_triton(rows.device) and rows.is_contiguous() and total.is_contiguous() and len(rows) <= _MOST_ROWS:
        from trl_fused.kernels.layer.functions import add_rows

        add_rows(total, rows)
    else:
        total.add_(rows.sum(0, dtype=torch.float32))
