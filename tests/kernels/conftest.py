import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    """A kernel that leaves part of its output unwritten, or adds to it, can't pass on memory that happens to be 0."""

    def poisoned(allocate):
        def allocate_nan(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and not torch.compiler.is_compiling() and tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
            return tensor

        return allocate_nan

    for owner, name in [(torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")]:
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
