"""CUDA graphs over a decoder: one for each size of pass, all captured at once, so that no later step stalls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trl_fused.batch import TokenTree
from trl_fused.compat.modules import trained_parameters_swapped
from trl_fused.compat.patching import sync_mode
from trl_fused.runtime.gradients import Gradients
from trl_fused.runtime.head_tap import Projection
from trl_fused.runtime.mixers import Mixer


class Decoded(NamedTuple):
    projection: Projection  # the head that the model was about to call
    outputs: Sequence[Tensor]  # [T, ...] each: the hidden states, then any router's logits


Decoder = Callable[[TokenTree, bool], Decoded]  # the last says whether it is being captured


@dataclass(frozen=True)
class _Graph:
    tree: TokenTree
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph | None
    decoded: Decoded
    output_grads: Sequence[Tensor]


class DecoderGraphs:
    """Graphs with gradients and without share one memory pool, sized for the largest graph."""

    def __init__(self, model: nn.Module, gradients: Gradients, sizes: Sequence[int], mixer: Mixer) -> None:
        self.sizes, self._mixer = sizes, mixer
        self._model, self._gradients = model, gradients
        self._graphs: dict[tuple[int, bool], _Graph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._replay: Any = None  # the last one with gradients, until its backward pass

    def __len__(self) -> int:
        return len(self._graphs)

    def serves(self, tree: TokenTree) -> bool:
        # A second replay would overwrite the activations that the first one's backward pass needs.
        return len(tree) in self.sizes and self._replay is None and self._mixer.fits_graph(tree)

    def lacks(self, differentiable: bool) -> bool:
        return (self.sizes[0], differentiable) not in self._graphs

    def end_pass(self) -> None:
        self._replay = None

    def capture(self, decoder: Decoder, like: TokenTree, warm_up_all: bool) -> None:
        """In the present gradient mode. The largest comes first, so that the others fit into the memory it used."""
        trees = [self._mixer.prepare(_blank(like, size), for_graph=True) for size in sorted(self.sizes, reverse=True)]
        with ExitStack() as stack:
            twins = {}
            if torch.is_grad_enabled():
                # The real parameters' gradient nodes belong to another stream, and carry DDP's hooks.
                twins = stack.enter_context(trained_parameters_swapped(self._model))
                for parameter, twin in twins.items():
                    twin.grad = self._gradients.buffers.get(parameter)
            # Compiling and tuning can't happen within a capture.
            shapes = [_warm_up(decoder, tree) for tree in (trees if warm_up_all else trees[-1:])][0]
            buffers = [[each.new_empty(len(trees[0]), *each.shape[1:]) for each in shapes] for _ in range(2)]
            torch.cuda.empty_cache()
            graphs = {(len(tree), torch.is_grad_enabled()): self._capture(decoder, tree, *buffers) for tree in trees}
            if any(twin.grad is not self._gradients.buffers.get(parameter) for parameter, twin in twins.items()):
                raise RuntimeError("a gradient was not accumulated in place")
        self._graphs |= graphs

    def run(self, tree: TokenTree) -> Decoded:
        graph = self._graphs[len(tree), torch.is_grad_enabled()]
        for static, given in zip(_tensors(graph.tree), _tensors(self._mixer.prepare(tree, True)), strict=True):
            static.copy_(given)
        outputs = _Replay.apply(graph, self.end_pass, torch.empty(0, requires_grad=True))
        self._replay = graph.backward
        return graph.decoded._replace(outputs=outputs)

    def _capture(self, decoder: Decoder, tree: TokenTree, outputs: list[Tensor], grads: list[Tensor]) -> _Graph:
        outputs, grads = ([each[: len(tree)] for each in buffers] for buffers in (outputs, grads))
        device, backward = tree.ends.device, None
        with self._recording(device) as forward:
            decoded = decoder(tree, True)
            for static, output in zip(outputs, decoded.outputs, strict=True):
                static.copy_(output.detach())
        if torch.is_grad_enabled():
            with self._recording(device) as backward:
                _backward(decoded.outputs, grads)
        return _Graph(tree, forward, backward, decoded._replace(outputs=outputs), grads)

    @contextmanager
    def _recording(self, device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache every time.
        graph = torch.cuda.CUDAGraph()
        # A cast cached outside the graph would be stale at replay, and one cached inside holds nothing yet.
        torch.clear_autocast_cache()
        # A host sync that reaches CUDA spoils the capture, whereas a Python error lets it end cleanly.
        with torch.cuda.stream(_capture_stream(device)), sync_mode("error"):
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


def _tensors(tree: TokenTree) -> list[Tensor]:
    return [*(each for each in vars(tree).values() if isinstance(each, Tensor)), *tree.tables]


def _blank(like: TokenTree, size: int) -> TokenTree:
    """A row of filler."""
    zeros = like.position_ids.new_zeros(1, size)
    ends = torch.arange(1, size + 1, dtype=like.ends.dtype, device=like.ends.device)
    return TokenTree(zeros + like.input_ids[:, :1], zeros, ends, zeros + 1)


def _warm_up(decoder: Decoder, tree: TokenTree) -> list[Tensor]:
    """Adds zeros to the gradients. Returns empty tensors like the outputs."""
    outputs = decoder(tree, False).outputs
    if torch.is_grad_enabled():
        _backward(outputs, [torch.zeros_like(each) for each in outputs])
    return [each.new_empty(0, *each.shape[1:]) for each in outputs]


def _backward(outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    if not outputs[0].requires_grad:
        raise RuntimeError("no trained parameter lies before the head")
    pairs = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
    with torch.autocast(outputs[0].device.type, enabled=False):
        torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, on_backward: Callable[[], None], anchor: Tensor) -> tuple[Tensor, ...]:
        ctx.graph, ctx.on_backward = graph, on_backward
        graph.forward.replay()
        return tuple(each.clone() for each in graph.decoded.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        graph, ctx.graph = ctx.graph, None
        if graph is None:
            raise RuntimeError("CUDA graphs allow one backward pass for each forward. Set fused_cuda_graphs=False.")
        for static, grad in zip(graph.output_grads, grads, strict=True):
            static.copy_(grad)
        graph.backward.replay()
        vars(ctx).pop("on_backward")()
        return None, None, None
