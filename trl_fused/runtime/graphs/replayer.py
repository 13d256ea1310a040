"""The life of a model's graphs: when they are captured, which passes replay them, and when they go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from trl_fused.batch import TokenTree
from trl_fused.compat.autograd import End, watching_partial_passes
from trl_fused.compat.devices import drew_numbers, random_state
from trl_fused.kernels.head import Detail
from trl_fused.plan.plan import describe
from trl_fused.runtime.graphs.capture import was_replayed
from trl_fused.runtime.graphs.decoder import Decoder, DecoderGraphs
from trl_fused.runtime.graphs.gradients import GradientBuffers
from trl_fused.runtime.heads.tap import FusedHead
from trl_fused.runtime.mixers import Mixer


class Replayer:
    """`give_up` is told why this model can't have graphs after all. `capturing` encloses the wait for them."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        differentiable: bool,
        give_up: Callable[[str], None],
        capturing: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._model, self._device, self._differentiable, self._give_up = model, device, differentiable, give_up
        self._capturing, self._asked_for_weights = capturing, False
        self.graphs: DecoderGraphs | None = None
        self.gradients: GradientBuffers | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return () if self.graphs is None else tuple(self.graphs.sizes)

    def drop(self) -> None:
        self.graphs = self.gradients = None

    def follow_gradients(self) -> None:
        """To where a reduction has put them, unless graphs hold their addresses."""
        if self.graphs is None and self.gradients is not None:
            self.gradients = GradientBuffers(self._model, self._differentiable)

    @contextmanager
    def step(self, sizes: tuple[int, ...], mixer: Mixer) -> Iterator[None]:
        """Graphs are captured once `sizes` are given and an earlier step has shown which gradients there are."""
        if self.gradients is not None and self.gradients.moved():
            self.drop()
        if self.gradients is not None:
            if sizes and self.sizes != sizes:
                self.graphs = DecoderGraphs(self.gradients, sizes, mixer)
            self.gradients.attach()
        before = random_state(self._device) if self.gradients is None else None
        watching = watching_partial_passes(self._before_partial_pass) if self._differentiable else nullcontext()
        try:
            # cuBLAS keeps a workspace for each thread, and autograd would use a second.
            with torch.autograd.set_multithreading_enabled(False), watching:
                yield
        finally:
            if self.graphs is not None:
                self.graphs.end_pass()
        if self._asked_for_weights:
            self._asked_for_weights = False
            self._give_up("a step took gradients of its own with respect to weights")
        elif before is not None and drew_numbers(self._device, before):
            self._give_up("a step drew random numbers")
        elif before is not None:
            self.gradients = GradientBuffers(self._model, self._differentiable)

    def graphs_for(
        self, tree: TokenTree, detail: Detail, decoder: Decoder, head: FusedHead, compiled: bool
    ) -> DecoderGraphs | None:
        """Captures those that are missing."""
        if (graphs := self.graphs) is None or not graphs.serves(tree):
            return None
        try:
            if graphs.lacks(torch.is_grad_enabled()):
                with self._capturing():
                    graphs.capture(decoder, head, tree, compiled)
            if graphs.head.lacks(detail):
                graphs.head.capture(detail)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_up(f"capturing failed: {describe(error)}")
            return None
        return graphs

    def _before_partial_pass(self, outputs: Sequence[End], leaves: set[Tensor]) -> None:
        """Autograd sees no path through a graph to the weights, and would give them no gradient."""
        if leaves.isdisjoint(self._model.parameters()):
            return
        if self.graphs is not None and was_replayed(outputs):
            raise RuntimeError(
                "CUDA graphs hide the weights from torch.autograd.grad and backward(inputs=...), and the first step "
                "used neither. Set fused_cuda_graphs=False."
            )
        self._asked_for_weights = True
