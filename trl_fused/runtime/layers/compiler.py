"""Compiles decoder layers. Layers of one class share their compiled code."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from trl_fused.batch import TokenTree
from trl_fused.compat import dynamo
from trl_fused.compat.autograd import watching_partial_passes
from trl_fused.compat.outputs import Collected, Relay, relaying
from trl_fused.compat.patching import without_gradients
from trl_fused.kernels.attention import mark_dynamic
from trl_fused.plan.plan import describe
from trl_fused.runtime.layers.attention import PackedMask

# Rounding where eager PyTorch rounds keeps a compiled policy level with its reference, and with the unfused run.
# A layer's only softmax is a router's, for which the online form is no gain and makes the compiler warn.
COMPILE_OPTIONS: dict[str, Any] = {"options": {"emulate_precision_casts": True, "online_softmax": False}}
_TOLERANCE = 0.05


class _NotCompiled(RuntimeError):
    pass


def _call(
    forward: Callable[..., Any],
    recompute: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    relay: Relay,
    names: tuple[str, ...],
) -> tuple[Any, Collected]:
    # Run as it stands, this would recompute the layer once the pass's patches are undone.
    if not torch.compiler.is_compiling():
        raise _NotCompiled("torch.compile is switched off")
    layer = partial(relay.call, names, partial(forward, **kwargs))
    return checkpoint(layer, *args, use_reentrant=False) if recompute else layer(*args)


class LayerCompiler:
    """Tries each kind of layer call once, forward and backward, and gives up for good at the first failure."""

    def __init__(
        self, on_failure: Callable[[str], None], compiling: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._compiled = torch.compile(_call, fullgraph=True, **COMPILE_OPTIONS)
        self._on_failure, self._compiling = on_failure, compiling
        self._tried: set[tuple[Any, ...]] = set()
        self._failed, self._relay = False, Relay()
        self._row: tuple[int, ...] = ()

    def begin_pass(self, tree: TokenTree) -> None:
        self._row = tree.input_ids.shape
        for table in tree.tables:
            if len(table) > 1:
                dynamo.mark_dynamic(table, 0)

    def accepts(
        self,
        layer: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        recompute: bool,
    ) -> bool:
        inputs = tree_leaves((args, kwargs))
        shapes = [item.visibility.window for item in inputs if isinstance(item, PackedMask)]
        flows = [isinstance(item, Tensor) and item.requires_grad and torch.is_grad_enabled() for item in inputs]
        kind = (*map(type, (layer, *layer.children())), torch.is_grad_enabled(), recompute, *shapes, *flows)
        if not self._failed and kind not in self._tried:
            self._tried.add(kind)
            try:
                with self._compiling():
                    self._try(layer, forward, args, kwargs, recompute)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._fail(error)
        return not self._failed

    def run(self, forward: Callable[..., Any], recompute: bool, /, *args: Any, **kwargs: Any) -> Any:
        failures: tuple[type[Exception], ...] = (_NotCompiled, *dynamo.errors())
        try:
            return self._run(forward, recompute, args, kwargs, collects=True)
        except failures as error:
            self._fail(error)
            return forward(*args, **kwargs)

    def _run(
        self,
        forward: Callable[..., Any],
        recompute: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        collects: bool,
    ) -> Any:
        if not torch.is_grad_enabled():
            # Checkpointing makes embeddings require a gradient even here, which would compile the first layer apart.
            args = tuple(item.detach() if isinstance(item, Tensor) else item for item in args)
        _mark_token_dimensions(tree_leaves((args, kwargs)), self._row)
        with dynamo.settings_for_layers(), relaying(self._relay) as wanted:
            output, collected = self._compiled(forward, recompute, args, kwargs, self._relay, tuple(wanted))
        for name in wanted if collects else ():
            wanted[name] += collected[name]
        return output

    def _try(
        self,
        layer: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        recompute: bool,
    ) -> None:
        # Neither trial may add to what the model's pass collects.
        with without_gradients(), relaying(Relay()):
            expected = tree_leaves(forward(*args, **kwargs))[0].float()
        args = tuple(
            item.detach().requires_grad_(item.requires_grad) if isinstance(item, Tensor) else item for item in args
        )
        actual = tree_leaves(self._run(forward, recompute, args, kwargs, collects=False))[0]
        if (actual - expected).norm() > _TOLERANCE * expected.norm():
            raise RuntimeError("the compiled layer's output differs from the layer's own")
        if actual.requires_grad:
            leaves = [leaf for leaf in (*args, *layer.parameters()) if isinstance(leaf, Tensor) and leaf.requires_grad]
            with watching_partial_passes(lambda *_: None):  # so that the graphs don't take it for the loss's
                torch.autograd.grad(actual, leaves, torch.ones_like(actual), allow_unused=True)

    def _fail(self, error: Exception) -> None:
        if not self._failed:
            self._failed = True
            self._on_failure(f"compiling failed: {describe(error)}")


def _mark_token_dimensions(inputs: list[Any], row: tuple[int, ...]) -> None:
    """Only the token count varies. With every size and number symbolic, compiling takes several times as long."""
    for item in inputs:
        if isinstance(item, PackedMask):
            mark_dynamic(item.visibility)
        elif isinstance(item, Tensor) and item.shape[:2] == row:
            dynamo.mark_dynamic(item, 1)
