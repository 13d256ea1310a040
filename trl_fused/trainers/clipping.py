"""Leaves clipping to the update, wherever nothing looks at the gradients between the two."""

from typing import Any

from torch import nn
from transformers import Trainer

from trl_fused.engine.clipping import can_clip_in_update, clip_in_update, forget_scale
from trl_fused.trainers.overrides import is_overridden


class ClipsInUpdate(Trainer):
    def _clip_grad_norm(self, model: nn.Module) -> Any:
        optimizer, trained = self._bare_optimizer, self._models.trained()
        if not (self._gradients_go_unseen() and can_clip_in_update(optimizer, trained)):
            return super()._clip_grad_norm(model)
        return clip_in_update(optimizer, self._small_updates, trained, self.args.max_grad_norm)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            forget_scale(self._bare_optimizer)  # of a step that never came

    def _gradients_go_unseen(self) -> bool:
        models, events = self._models, ("on_pre_optimizer_step", "on_optimizer_step")
        plain = models.in_passes and models.set_up.weights_stay and not models.policy.anatomy.is_split
        methods = [(self, "_clip_grad_norm"), (self, "_get_grad_norm")]
        methods += [(each, event) for each in self.callback_handler.callbacks for event in events]
        plain &= self.accelerator.scaler is None and "clip_grad_norm_" not in vars(self.accelerator)
        return plain and not any(is_overridden(*each) for each in methods)
