"""CUDA graphs over a decoder, one for each bucket of token counts.

The backward graph adds straight into `.grad`, so each gradient keeps one buffer for the whole run.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.batch import PackedRow
from trl_fused.compat.patching import sync_mode
from trl_fused.plan.plan import describe

MAX_GRAPHS = 32

Decoder = Callable[[PackedRow], Tensor]  # to hidden states [T, H]
_Bucket = tuple[int, int, int]  # tokens, segments, longest


@dataclass(frozen=True)
class _Graph:
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph | None
    hidden: Tensor
    hidden_grad: Tensor


class DecoderGraphs:
    """A bucket runs eagerly the first time, which also warms it up, and is captured the second.

    All graphs share one memory pool. The largest bucket is captured first, and the others fit into what it used.
    """

    def __init__(self, model: nn.Module, on_failure: Callable[[str], None]) -> None:
        self._parameters = list(model.parameters())
        self._on_failure = on_failure
        self._signature: list[tuple[int, bool]] = []
        self._grads: dict[Tensor, Tensor] | None = None
        self._rows: dict[_Bucket, PackedRow] = {}  # each graph's inputs
        self._graphs: dict[_Bucket, _Graph] = {}
        self._buffers = torch.empty(2, 0, 0)  # the output and its gradient, if any, shared by all graphs
        self._differentiated = False

    def __len__(self) -> int:
        return len(self._graphs)

    @contextmanager
    def micro_step(self) -> Iterator[None]:
        """Encloses one forward and backward pass."""
        signature = [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters]
        if signature != self._signature:
            self._signature, self._grads, self._rows, self._graphs = signature, None, {}, {}
        self._differentiated = False
        self._attach_grads()
        # cuBLAS keeps a workspace for each thread, and autograd would use a second.
        with torch.autograd.set_multithreading_enabled(False):
            yield
        if self._grads is None and self._differentiated:
            # Learnt from an eager pass: a parameter that the loss doesn't reach must keep a gradient of None.
            self._grads = {parameter: parameter.grad for parameter in self._parameters if parameter.grad is not None}

    def run(self, decoder: Decoder, row: PackedRow) -> Tensor:
        bucket = (row.input_ids.shape[1], len(row.query_starts), row.longest)
        differentiable = torch.is_grad_enabled()
        # A second replay would overwrite the activations that the first one's backward pass needs.
        ready = not (differentiable and (self._grads is None or self._differentiated))
        self._differentiated |= differentiable
        if ready and bucket in self._rows and bucket not in self._graphs:
            try:
                self._capture_in_pool(decoder, bucket)
            except Exception as error:
                self._rows, self._graphs = {}, {}
                self._on_failure(f"capturing failed: {describe(error)}")
        graph = self._graphs.get(bucket)
        if not ready or graph is None or (graph.backward is not None) != differentiable:
            hidden = decoder(row)
            if bucket not in self._rows and len(self._rows) < MAX_GRAPHS:
                self._rows[bucket] = copy.deepcopy(row)
            if not self._graphs:
                self._buffers = hidden.new_empty(2, 0, hidden.shape[1])
            return _Apart.apply([hidden], torch.empty(0, requires_grad=True)) if hidden.requires_grad else hidden
        for name, static in vars(self._rows[bucket]).items():
            if isinstance(static, Tensor):
                static.copy_(getattr(row, name))
        return _Replay.apply(graph, torch.empty(0, requires_grad=True))

    def _attach_grads(self) -> None:
        cleared = []
        for parameter, buffer in (self._grads or {}).items():
            if parameter.grad is None:
                cleared.append(buffer)
            elif parameter.grad is not buffer:
                buffer.copy_(parameter.grad)
            parameter.grad = buffer
        if cleared:
            torch._foreach_zero_(cleared)

    def _capture_in_pool(self, decoder: Decoder, bucket: _Bucket) -> None:
        if bucket[0] > self._buffers.shape[1] or not self._graphs:
            # A pool grows by a whole new set of blocks for each larger graph, so it is replaced instead.
            largest, self._graphs = max(self._rows), {}
            self._buffers = self._buffers.new_empty(1 + torch.is_grad_enabled(), largest[0], self._buffers.shape[2])
            torch.cuda.empty_cache()
            self._pool = torch.cuda.graph_pool_handle()
            self._graphs[largest] = self._capture(decoder, self._rows[largest])
        if bucket not in self._graphs:
            self._graphs[bucket] = self._capture(decoder, self._rows[bucket])

    def _capture(self, decoder: Decoder, row: PackedRow) -> _Graph:
        tokens = row.input_ids.shape[1]
        hidden, hidden_grad = self._buffers[0, :tokens], self._buffers[-1, :tokens]
        grads = [parameter.grad for parameter in self._parameters]
        backward = None
        try:
            with self._recording() as forward:
                output = decoder(row)
                hidden.copy_(output.detach())
            if output.requires_grad:
                with self._recording() as backward, torch.autocast("cuda", enabled=False):
                    output.backward(hidden_grad)
            elif torch.is_grad_enabled():
                raise RuntimeError("no trained parameter lies before the head")
            if any(parameter.grad is not grad for parameter, grad in zip(self._parameters, grads, strict=True)):
                raise RuntimeError("a gradient was not accumulated in place")
        finally:
            for parameter, grad in zip(self._parameters, grads, strict=True):
                parameter.grad = grad
        return _Graph(forward, backward, hidden, hidden_grad)

    @contextmanager
    def _recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache every time.
        graph = torch.cuda.CUDAGraph()
        # A cast cached outside the graph would be stale at replay, and one cached inside holds nothing yet.
        torch.clear_autocast_cache()
        # A host sync that reaches CUDA spoils the capture, whereas a Python error lets it end cleanly.
        with torch.cuda.stream(_capture_stream(self._buffers.device)), sync_mode("error"):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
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
    """One for all graphs, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class _Apart(torch.autograd.Function):
    """Runs an eager pass's backward apart from the head's, as a replay does.

    In one backward pass, a tied head's gradient would be held until the embedding's arrives, on top of `.grad`.
    """

    @staticmethod
    def forward(ctx: Any, boxed_hidden: list[Tensor], anchor: Tensor) -> Tensor:
        (ctx.hidden,) = boxed_hidden
        return ctx.hidden.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        vars(ctx).pop("hidden").backward(grad)
        return None, None


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, anchor: Tensor) -> Tensor:
        ctx.graph = graph
        graph.forward.replay()
        return graph.hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        graph, ctx.graph = ctx.graph, None
        if graph is None:
            raise RuntimeError("CUDA graphs allow one backward pass for each forward. Set fused_cuda_graphs=False.")
        graph.hidden_grad.copy_(grad)
        graph.backward.replay()
        return None, None
