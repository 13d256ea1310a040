"""The reference of DPO and KTO: a separate model, or the policy without its adapters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

from torch import Tensor, nn

from trl_fused.batch import Examples, Layout
from trl_fused.compat.modules import plain_parts
from trl_fused.compat.patching import replaced, without_gradients
from trl_fused.engine.remembered import RememberedLogps
from trl_fused.engine.run import Context, Run
from trl_fused.engine.scorer import Scorer
from trl_fused.kernels.checksum.api import Checksum
from trl_fused.model.adapters import reference_role
from trl_fused.model.anatomy import Anatomy
from trl_fused.model.as_passed import frozen_adapters, keep_outside_weights, keeps_adapter, start_of
from trl_fused.model.fingerprint import has_users_hooks
from trl_fused.model.weights import following, weights_digest
from trl_fused.plan.facts import SetUp, Workload
from trl_fused.runtime.casts import Watched


class Summing(NamedTuple):
    """How an objective adds up a sequence's log-probs."""

    add_up: Callable[[Tensor, Layout], Tensor]  # [sequences, T] to [sequences]
    settings: object = None  # whatever that depends on


class ReferenceScores(NamedTuple):
    logps: Tensor  # [sequences of each example, examples]
    token_logps: Callable[[], Tensor]  # [sequences, T]. Runs the reference, if the sums were remembered.


class Reference:
    """Without a separate model and without adapters, it is the policy itself, which serves only to precompute."""

    def __init__(self, run: Run, set_up: SetUp, workload: Workload) -> None:
        self.model, self.is_separate = run.model if run.separate is None else run.separate, run.separate is not None
        whole = Anatomy(self.model)
        self.role: Context = nullcontext
        self.is_policy, self.is_base = not (self.is_separate or whole.is_peft), False
        self.is_speaking = self.is_separate  # whether a call on its model means the reference, and not the policy
        trained: set[str] = set()
        kept: dict[str, Tensor] = {}
        if not self.is_separate and whole.is_peft:
            if set_up.weights_stay:
                keep_outside_weights(whole.model)
            self.role, trained = reference_role(whole.model), set(whole.model.active_adapters)
            self.is_base = not (frozen_adapters(whole.model) or keeps_adapter(whole.model))
            kept = start_of(whole.model).weights
        set_up = replace(set_up, module_hooks=has_users_hooks(whole.model))
        self.scorer = Scorer(self.model, run, set_up, workload, trains=not self.is_separate, role=self.role)
        tensors, checksum = (
            following(whole.model, lambda path, _: trained.isdisjoint(path.split(".")) and path not in kept),
            Checksum(set_up.device),
        )

        def sum_weights() -> Tensor:
            own = map(self.scorer.parallel.own_weight, tensors())
            return checksum([part for each in (*own, *kept.values()) for part in plain_parts(each)])

        self.remembered = RememberedLogps(sum_weights, set_up.device)
        self.watched = None if self.is_policy else Watched(tensors, self.remembered.look_at_weights)

    @property
    def forgets_because(self) -> str | None:
        """An example's log-probs can be used again if they depend neither on noise nor on its batch."""
        return self.scorer.plan.reasons.get("passes") or ("it has hooks" if self.scorer.set_up.module_hooks else None)

    @cached_property
    def digest(self) -> str:
        """Of its weights and settings when it is first asked for. Every process must call this."""
        with self.role() if start_of(Anatomy(self.model).model).weights else nullcontext():
            return weights_digest(self.model, without_adapters=self.is_base)

    @contextmanager
    def speaking(self) -> Iterator[None]:
        """For a subclass's method, which is given the model and can't tell the two roles apart."""
        with replaced(self, "is_speaking", True), self.role(), without_gradients():
            yield

    @without_gradients()
    def token_logps(self, model: nn.Module, layout: Layout) -> Tensor:
        return self.scorer.score(model, layout).tokens.logps

    def recalls(self, passes: Sequence[Examples], summing: Summing) -> bool:
        """Whether all of them are remembered. In lockstep every process must call this, and all get one answer."""
        keys = [self._keys(each, summing) for each in passes]
        known = all(keys) and self.remembered.knows([key for each in keys for key in each])
        return not self.scorer.parallel.keep_pace(not known)

    @without_gradients()
    def score(self, model: nn.Module, layout: Layout, summing: Summing, recalls: bool | None = None) -> ReferenceScores:
        """`model` is the reference as it is called, within any wrapper. `recalls` is that method's answer, if known."""
        examples, token_logps = layout.examples, cache(partial(self.token_logps, model, layout))
        self.scorer.verify(model, examples)
        keys = self._keys(examples, summing)
        if keys and recalls is None:
            recalls = not self.scorer.parallel.keep_pace(not self.remembered.knows(keys))
        if keys and recalls:
            return ReferenceScores(self.remembered.recall(keys)[:, : examples.sides].t(), token_logps)
        logps = summing.add_up(token_logps(), layout).view(examples.sides, -1)
        if keys:
            self.remembered.store(keys, logps.t())
        return ReferenceScores(logps, token_logps)

    def _keys(self, examples: Examples, summing: Summing) -> list[bytes]:
        """Empty if they can't be remembered."""
        if self.forgets_because is not None or not examples.sequences.separable:
            return []
        return [examples.digest(index) + repr(summing.settings).encode() for index in range(len(examples))]
