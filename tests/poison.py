"""A fixture under which a kernel that leaves part of a result unwritten fails its test."""

import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def fresh_buffers_hold_nan():
    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            plain = type(tensor) is torch.Tensor and not torch.compiler.is_compiling()
            return tensor.fill_(torch.nan) if plain and tensor.is_floating_point() else tensor

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty_like", poisoned(torch.empty_like))
        patch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
        yield
