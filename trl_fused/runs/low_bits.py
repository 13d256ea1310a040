"""Has a trainer's optimizer keep small updates, and its checkpoints hold them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from safetensors.torch import save_file
from torch import Tensor
from transformers import Trainer

from trl_fused.compat.modules import four_bit_weights, is_shard
from trl_fused.compat.scaler import unscale_any_gradients
from trl_fused.engine.precision import HALF, REMEDY, SmallUpdates
from trl_fused.model.anatomy import Anatomy
from trl_fused.runs.adapter_files import FORMAT_VERSION, read_own_weights
from trl_fused.runs.folder import LOW_BITS


class KeepsSmallUpdates(Trainer):
    _small_updates: list[SmallUpdates] = []

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Before DDP writes to the weights of some processes.
        for updates in self._small_updates:
            updates.forget_overwritten()
        try:
            return super().train(*args, **kwargs)
        finally:
            for updates in self._small_updates:
                updates.end_run()

    def _keep_small_updates(self) -> None:
        """By now a sharding engine has made whatever float32 copies it keeps, and no checkpoint's state is loaded."""
        self._small_updates = []
        trains_half = any(each.requires_grad and each.dtype in HALF for each in self.model.parameters())
        if trains_half and getattr(self.args, "keep_small_updates", True) and not self.is_deepspeed_enabled:
            self._small_updates = SmallUpdates.of(self._own_optimizer())
            if (scaler := self.accelerator.scaler) is not None:
                scaler._unscale_grads_ = partial(unscale_any_gradients, scaler)
        elif trains_half and hasattr(self._bare_optimizer, "_small_updates"):
            raise ValueError("keep_small_updates is False, and this optimizer has kept them so far. Use a new one.")

    def _wrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Under FSDP2 with mixed precision, accelerate widens the trained weights of all models but 4-bit ones."""
        widens = self.accelerator.is_fsdp2 and self.accelerator.mixed_precision != "no" and four_bit_weights(model)
        for each in model.parameters() if widens and getattr(self.args, "keep_small_updates", True) else ():
            if each.requires_grad and each.dtype in HALF and not is_shard(each):
                each.data = each.data.float()
        return super()._wrap_model(model, *args, **kwargs)

    @property
    def _bare_optimizer(self) -> Any:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    def _own_optimizer(self) -> Any:
        optimizer = self._bare_optimizer
        if self.is_fsdp_enabled and self.accelerator.mixed_precision == "no":
            raise ValueError(f"FSDP keeps float32 weights only with bf16=True. Set that. Or else: {REMEDY}")
        if self.is_fsdp_enabled or any(map(is_shard, self.model.parameters())):
            raise ValueError(f"The model was sharded in half precision before the trainer got it. {REMEDY}")
        if hasattr(optimizer, "fused_backward"):
            raise ValueError(f"LOMO writes half-precision weights itself. {REMEDY}")
        return optimizer

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._small_updates and self.args.should_save:
            low = {name: each.cpu().contiguous() for name, each in self._low_bits()}
            save_file(low, Path(output_dir, LOW_BITS), {"format_version": FORMAT_VERSION})

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and self._small_updates:
            saved = read_own_weights(Path(checkpoint, LOW_BITS)) or {}
            for name, low in self._low_bits():
                low.copy_(saved[name]) if name in saved else low.zero_()

    def _low_bits(self) -> Iterator[tuple[str, Tensor]]:
        names = {each: name for name, each in Anatomy(self.model).model.named_parameters()}
        for updates in self._small_updates:
            yield from ((names[each], updates.low_bits(each)) for each in updates.weights() if each in names)
