"""DistributedDataParallel. Passes go round the wrapper, so graphs work, and processes may differ in their passes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trl_fused.engine.parallel.group import Group
from trl_fused.engine.parallel.handing import empty_pass


class DDP(Group):
    def before_wrapping(self) -> None:
        """Passes then add straight into DDP's buckets, which spares their memory and a copy each way."""
        if self.accelerator.ddp_handler is not None:
            self.accelerator.ddp_handler.gradient_as_bucket_view = True

    @property
    def moves_gradients(self) -> bool:
        """DDP orders its buckets anew after the first step."""
        return getattr(getattr(self.accelerator, "ddp_handler", None), "gradient_as_bucket_view", False)

    def called(self, model: nn.Module) -> nn.Module:
        if isinstance(model, DistributedDataParallel) and not (model.require_backward_grad_sync or model.static_graph):
            return model.module
        return model

    @contextmanager
    def reducing_once(self, model: nn.Module) -> Iterator[None]:
        """Within the caller's own `no_sync`, nothing is reduced."""
        if not (isinstance(model, DistributedDataParallel) and model.require_backward_grad_sync):
            yield
            return
        with model.no_sync():
            yield
        trained = (each for each in model.module.parameters() if each.requires_grad)
        empty_pass(model, model.module, dict.fromkeys(trained)).backward()
