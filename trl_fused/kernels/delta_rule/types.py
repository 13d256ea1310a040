"""What the back ends of the delta rule are given."""

from typing import NamedTuple

from torch import Tensor

NORM_EPSILON = 1e-6  # transformers'


class Inputs(NamedTuple):
    """Also the shapes of their gradients."""

    query: Tensor  # [T, key heads, D]
    key: Tensor  # [T, key heads, D]
    value: Tensor  # [T, heads, Dv]
    log_decay: Tensor  # [T, heads], at least float32
    beta: Tensor  # [T, heads], at least float32
