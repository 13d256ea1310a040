"""A function's forward and backward pass as two CUDA graphs, which autograd replays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trl_fused.compat.autograd import End, comes_from
from trl_fused.compat.patching import sync_mode

Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Buffers:
    """What graphs read and write. They lie outside the pool, whose memory the next graph overwrites.

    The backward pass uses them again, for their gradients.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    first_has_gradient: bool = False  # of the inputs


@dataclass(frozen=True)
class Graph:
    buffers: Buffers
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph | None

    def run(self, inputs: Sequence[Tensor], on_backward: Callable[[], None] = lambda: None) -> Sequence[Tensor]:
        """No other graph of the pool may run before this one's backward pass."""
        return _Replay.apply(self, on_backward, torch.empty(0, requires_grad=True), *inputs)


def capture(function: Function, buffers: Buffers, pool: Any) -> Graph:
    """In the present gradient mode. Parameters must have a `.grad` to add into."""
    inputs, backward = list(buffers.inputs), None
    if buffers.first_has_gradient:
        inputs[0] = inputs[0].detach().requires_grad_()
    with _recording(pool, inputs[0].device) as forward:
        outputs = function(*inputs)
        for static, output in zip(buffers.outputs, outputs, strict=True):
            static.copy_(output.detach())
    if torch.is_grad_enabled():
        with _recording(pool, inputs[0].device) as backward:
            _backward(outputs, buffers.outputs)
            if inputs[0].grad is not None:
                buffers.inputs[0].copy_(inputs[0].grad)
    return Graph(buffers, forward, backward)


def warm_up(function: Function, *inputs: Tensor) -> list[Tensor]:
    """Compiles and tunes, which a capture can't, and adds zeros to the gradients. Returns outputs without rows."""
    outputs = function(*inputs)
    if torch.is_grad_enabled():
        _backward(outputs, [torch.zeros_like(each) for each in outputs])
    return [each.new_empty(0, *each.shape[1:]) for each in outputs]


def was_replayed(outputs: Sequence[End]) -> bool:
    return comes_from(_Replay, outputs)


def _backward(outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    if not outputs[0].requires_grad:
        raise RuntimeError("no trained parameter lies before the head")
    pairs = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
    with torch.autocast(outputs[0].device.type, enabled=False):
        torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])


@contextmanager
def _recording(pool: Any, device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
    # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache every time.
    graph = torch.cuda.CUDAGraph()
    # A cast cached outside the graph would be stale at replay, and one cached inside holds nothing yet.
    torch.clear_autocast_cache()
    # A host sync that reaches CUDA spoils the capture, whereas a Python error lets it end cleanly.
    with torch.cuda.stream(_capture_stream(device)), sync_mode("error"):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        finally:
            torch.clear_autocast_cache()
        graph.capture_end()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: Graph, on_backward: Callable[[], None], anchor: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.graph, ctx.on_backward = graph, on_backward
        for static, given in zip(graph.buffers.inputs, inputs, strict=True):
            static.copy_(given)
        graph.forward.replay()
        return tuple(each.clone() for each in graph.buffers.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        graph, ctx.graph = ctx.graph, None
        if graph is None:
            raise RuntimeError("CUDA graphs allow one backward pass for each forward. Set fused_cuda_graphs=False.")
        for static, grad in zip(graph.buffers.outputs, grads, strict=True):
            static.copy_(grad)
        graph.backward.replay()
        vars(ctx).pop("on_backward")()
        first, *others = graph.buffers.inputs
        return None, None, None, first if graph.buffers.first_has_gradient else None, *[None] * len(others)
