"""Lets any optimizer update half-precision weights as if they were float32.

A bf16 weight of 0.02 has neighbours 1.2e-4 away, which would round a step of 1e-6 away. So its low bits are kept too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.compat.modules import contents_swapped, edits_of
from trl_fused.compat.patching import hidden_gradients, keep_last
from trl_fused.kernels.checksum.api import Checksum
from trl_fused.kernels.parts import up_to
from trl_fused.kernels.update.adamw import Rates, Slots, adamw
from trl_fused.kernels.update.low_bits import joined, split_into

HALF = (torch.bfloat16, torch.float16)
REMEDY = "Load the model in float32, or set keep_small_updates=False to let most of each update be rounded away."
# The optimizers of these packages treat each weight by itself, so only a few need be float32 at a time.
_WEIGHT_BY_WEIGHT = ("torch.optim.", "bitsandbytes.", "transformers.optimization", "torchao.")
_AT_A_TIME = 2**26  # elements
_UNUSUAL = ("amsgrad", "maximize", "capturable", "differentiable")


class SmallUpdates:
    """Hooks into an optimizer, which keeps its class, its groups and the form of its state dict."""

    def __init__(self, optimizer: Any, delegated: set[Tensor]) -> None:
        self._optimizer, self._delegated = optimizer, delegated
        self.clip_factor: Tensor | None = None  # of the gradients of the next step of a plain AdamW
        self._low: dict[Tensor, Tensor] = {}
        self._open: list[ExitStack] = []  # one for each call that is under way: a subclass's `step` calls its parent's
        self._edits: dict[Tensor, int] = {}  # of each weight, after the latest step
        self._sum: list[int] = []  # after the latest run
        opening = optimizer.register_step_pre_hook(lambda *_: self._enter(self._stepping))
        closing = optimizer.register_step_post_hook(lambda *_: self._end_step())
        # The others see the real weights, and their gradients.
        optimizer._optimizer_step_post_hooks.move_to_end(closing.id, last=False)
        keep_last(optimizer, opening.id)
        optimizer.register_load_state_dict_pre_hook(lambda *_: self._enter(self._loading))
        optimizer.register_load_state_dict_post_hook(lambda *_: self._open.pop().close())
        # A loss scaler then unscales the gradients itself, and skips a step that has overflowed.
        optimizer._step_supports_amp_scaling = False
        for name in ("train", "eval"):  # A schedule-free optimizer moves the weights in these.
            if callable(getattr(optimizer, name, None)):
                setattr(optimizer, name, self._on_whole_weights(getattr(optimizer, name)))

    @staticmethod
    def of(optimizer: Any) -> list["SmallUpdates"]:
        """One for each optimizer that updates weights. A wrapper leaves some or all of them to those that it holds."""
        found = [each for inner in _held_by(optimizer) for each in SmallUpdates.of(inner)]
        delegated = {weight for each in found for weight in each.weights()}
        if _has_copies(optimizer, delegated):
            raise ValueError(f"{type(optimizer).__name__} moves half-precision weights by copies of its own. {REMEDY}")
        if all(each in delegated or not _is_half(each) for group in optimizer.param_groups for each in group["params"]):
            return found
        if "_optimizer_step_pre_hooks" not in vars(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} doesn't call Optimizer.__init__, so it can't be given float32 values. "
                f"{REMEDY}"
            )
        if "_small_updates" not in vars(optimizer):
            optimizer._small_updates = SmallUpdates(optimizer, delegated)
        updates: SmallUpdates = optimizer._small_updates
        while updates._open:  # A call that failed has had no second hook.
            updates._open.pop().close()
        return [*found, updates]

    def weights(self) -> list[Tensor]:
        weights = (each for group in self._optimizer.param_groups for each in group["params"])
        return [each for each in weights if _is_half(each) and each not in self._delegated]

    def low_bits(self, weight: Tensor) -> Tensor:
        low = self._low.get(weight)
        if low is None or low.shape != weight.shape:
            low = self._low[weight] = torch.zeros_like(weight, dtype=torch.int16)
        elif low.device != weight.device:
            low = self._low[weight] = low.to(weight.device)
        return low

    def end_run(self) -> None:
        self._sum, self.clip_factor = self._checksum(), None

    def forget_overwritten(self) -> None:
        """For a new run. Within one, a write may as well be a mask or a swap, which must cost no low bits."""
        # A write may leave every value as it was, and one through `.data` isn't counted.
        if self._sum != self._checksum() or any(edits != edits_of(each) for each, edits in self._edits.items()):
            self._low.clear()

    def _checksum(self) -> list[int]:
        return Checksum(next(iter(self._low)).device)(list(self._low)).tolist() if self._low else []

    def _end_step(self) -> None:
        self._open.pop().close()
        self._edits = {each: edits_of(each) for each in self._low}

    def _enter(self, context: Callable[[], Any]) -> None:
        stack = ExitStack()
        if not self._open:
            stack.enter_context(context())
        self._open.append(stack)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Either updates the weights and hides them from the step, or hands it float32 twins."""
        optimizer = self._optimizer
        if not type(optimizer).__module__.startswith(_WEIGHT_BY_WEIGHT):
            # It may know its weights by more than its groups, so these stay the same objects.
            with self._twins(self.weights(), contents_swapped):
                yield
            return
        weights = [each for each in self.weights() if each.grad is not None]
        with torch.no_grad():
            self._adamw() if is_plain_adamw(optimizer) else self._in_parts(weights)
        with hidden_gradients(weights):
            yield

    def _adamw(self) -> None:
        factor, self.clip_factor = self.clip_factor, None
        for group in self._optimizer.param_groups:
            alike: dict[tuple[Any, ...], list[Slots]] = defaultdict(list)
            weights = [each for each in group["params"] if each.grad is not None and _is_half(each)]
            states = list(map(self._adamw_state, weights))
            if states:
                torch._foreach_add_([state["step"] for state in states], 1)
            for weight, state in zip(weights, states, strict=True):
                slots = Slots(weight, weight.grad, self.low_bits(weight), state["exp_avg"], state["exp_avg_sq"])
                alike[state["step"].item(), weight.device, weight.dtype].append(slots)
            for (step, *_), each in alike.items():
                rates = Rates.of(step, float(group["lr"]), group["betas"], group["eps"], group["weight_decay"])
                adamw(each, rates, factor)

    def _adamw_state(self, weight: Tensor) -> dict[str, Tensor]:
        state = self._optimizer.state[weight]
        if not state:
            state["step"] = torch.zeros(())
        for name, dtype in (("exp_avg", torch.bfloat16), ("exp_avg_sq", torch.float32)):
            if name not in state:
                state[name] = torch.zeros_like(weight, dtype=dtype)
            elif state[name].dtype != dtype:
                state[name] = state[name].to(dtype)
        if not state["step"].is_cpu:
            state["step"] = state["step"].cpu()
        return state

    def _in_parts(self, weights: list[Tensor]) -> None:
        optimizer = self._optimizer
        if not getattr(optimizer, "initialized", True):
            optimizer.check_overrides()  # bitsandbytes finds the embeddings, which keep 32 bits, by their identity.
        step = type(optimizer).step.__wrapped__  # without its hooks
        everything = [each for group in optimizer.param_groups for each in group["params"]]
        for part in up_to(_AT_A_TIME, weights, Tensor.numel):
            with self._twins(part), hidden_gradients(everything):
                step(optimizer)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """An optimizer rounds the state that it loads to its weights' dtype."""
        with self._standing_in(
            {each: each.new_empty((), dtype=torch.float32).expand_as(each) for each in self.weights()}
        ):
            yield
        for weight in self.weights() if is_plain_adamw(self._optimizer) else ():
            if self._optimizer.state.get(weight):
                self._adamw_state(weight)

    @contextmanager
    def _twins(
        self, weights: list[Tensor], in_their_place: Callable[[dict[Tensor, Tensor]], Any] | None = None
    ) -> Iterator[None]:
        """Changing a weight's own dtype would take DDP's hook from it."""
        twins: dict[Tensor, Tensor] = {}
        for weight in weights:
            is_new = weight not in self._low
            twin = twins[weight] = nn.Parameter(joined(weight.detach(), self.low_bits(weight)), weight.requires_grad)
            twin.grad = None if weight.grad is None else weight.grad.float()
            vars(twin).update(vars(weight))
            state = self._optimizer.state.get(weight, {})  # Some optimizers make it as they are built.
            state.update({name: each.float() for name, each in state.items() if _is_half(each) and is_new})
        edits = list(map(edits_of, weights))
        with (in_their_place or self._standing_in)(twins):
            yield
        if edits != list(map(edits_of, weights)):
            name = type(self._optimizer).__name__
            raise ValueError(f"{name} changes half-precision weights other than through its param_groups. {REMEDY}")
        for weight, whole in twins.items():
            split_into(weight.detach(), self.low_bits(weight), whole.detach())

    @contextmanager
    def _standing_in(self, twins: dict[Tensor, Tensor]) -> Iterator[None]:
        self._exchange(twins)
        try:
            yield
        finally:
            self._exchange({twin: weight for weight, twin in twins.items()})

    def _exchange(self, others: dict[Tensor, Tensor]) -> None:
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            group["params"][:] = [others.get(each, each) for each in group["params"]]
        state.update({other: state.pop(each) for each, other in others.items() if each in state})

    def _on_whole_weights(self, method: Callable[[], None]) -> Callable[[], None]:
        @wraps(method)
        def call() -> None:
            if all(group.get("train_mode") == (method.__name__ == "train") for group in self._optimizer.param_groups):
                return method()  # It has nothing to do.
            with self._twins(self.weights()):
                return method()

        return call


def is_plain_adamw(optimizer: Any) -> bool:
    if type(optimizer) is not torch.optim.AdamW:
        return False
    return not any(group.get(name) for group in optimizer.param_groups for name in _UNUSUAL)


def _held_by(optimizer: Any) -> list[Any]:
    values = (
        each.values() if isinstance(each, dict) else each if isinstance(each, list | tuple) else [each]
        for each in vars(optimizer).values()
    )
    held = (each for group in values for each in group if isinstance(each, torch.optim.Optimizer))
    return list(dict.fromkeys(each for each in held if each is not optimizer))


def _has_copies(wrapper: Any, weights: set[Tensor]) -> bool:
    """As Lookahead has, which would round its own updates."""

    def state(optimizer: Any) -> set[Tensor]:
        own = getattr(optimizer, "state", {})
        return {each for weight in weights if weight in own for each in own[weight].values() if _is_half(each)}

    return bool(state(wrapper).difference(*map(state, _held_by(wrapper))))


def _is_half(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in HALF
