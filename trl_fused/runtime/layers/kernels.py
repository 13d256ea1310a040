"""Puts fused functions in place of an uncompiled layer's norms, rotary embedding, linear layers and MLP, for one call.

Whatever a function doesn't fit goes to the model's own code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trl_fused.compat.devices import FLOATS, autocast_dtype, runs_triton
from trl_fused.compat.linears import (
    Cast,
    Kind,
    Projection,
    Replacement,
    can_bypass,
    children_of,
    kind_of,
    read_projection,
)
from trl_fused.compat.patching import Patch, patched
from trl_fused.kernels.layer import without_kernels
from trl_fused.kernels.layer.gating import Gating
from trl_fused.kernels.layer.linear import linear
from trl_fused.kernels.layer.mlp import GatedMLP
from trl_fused.kernels.layer.projection import is_trained
from trl_fused.kernels.layer.shared_input import SharedInput
from trl_fused.model import layer_parts
from trl_fused.model.layer_parts import Candidates, NormForm, RotaryForm
from trl_fused.model.residuals import residual_form
from trl_fused.model.tokenwise import is_tokenwise
from trl_fused.runtime.layers.residual import Residual, rounds_norms, takes_residual

_WIDEST_NORM = 16_384  # one program holds a whole row


def fused_layer(
    layer: nn.Module, forward: Callable[..., Any], parts: Candidates, *options: Any, **settings: Any
) -> Callable[..., Any]:
    """The layer's `forward` under `layer_kernels`, with its residual additions in its norms' kernels."""
    fused = layer_kernels(parts, *options, **settings)(forward)
    if getattr(forward, "__func__", None) is not type(layer).forward:
        return fused

    def run(*args: Any, **kwargs: Any) -> Any:
        if not (args and _fit(args[0]) and runs_triton(args[0].device)):
            return fused(*args, **kwargs)
        states, others = args[0], args[1:]
        form = residual_form(layer, parts, others, kwargs)
        if not takes_residual(form):
            return fused(*args, **kwargs)
        half = autocast_dtype(states.device) if states.dtype == torch.float32 else None
        half = half if half and rounds_norms(layer, parts, form) else None
        return fused(Residual(_add, half, states), *others, **kwargs).value()

    return run


@contextmanager
def layer_kernels(
    parts: Candidates,
    adds_to_grad: bool = False,
    lean: bool = False,
    tile_tokens: int | None = None,
    cast: Cast = Tensor.to,
) -> Iterator[None]:
    """A context manager, or a decorator whose function can be called again and again.

    Args:
        parts: The layer's.
        adds_to_grad: The backward pass adds in place to each `.grad` that exists.
        lean: The gated MLP keeps only its input. Meant for a layer under `torch.utils.checkpoint`.
        tile_tokens: The most tokens that the gated MLP works on at once. If given, other dense MLPs, and norms
            without a kernel, run in checkpointed tiles of that size. Another size may round differently.
        cast: Gives a linear layer's parameters in the dtype that they multiply in.
    """
    if tile_tokens is not None and tile_tokens < 1:
        raise ValueError(f"tile_tokens is {tile_tokens}. It must be at least 1, or None.")
    forwards = _Forwards(parts, adds_to_grad, lean, tile_tokens, cast)
    with patched(forwards.patches()):
        yield
    forwards.shared.forget()


@dataclass(frozen=True)
class _Forwards:
    """What runs in place of the parts' `forward`. Each reads its module's parameters and switches at every call."""

    parts: Candidates
    adds_to_grad: bool
    lean: bool
    tile_tokens: int | None
    cast: Cast
    shared: SharedInput = field(default_factory=SharedInput)

    @property
    def has_casts(self) -> bool:
        return self.cast is not Tensor.to

    def read(self, module: nn.Module) -> Projection | None:
        projection = read_projection(module)
        return projection._replace(cast=self.cast) if projection and self.has_casts else projection

    def patches(self) -> list[Patch]:
        parts, tiled = self.parts, self.tile_tokens is not None
        forwards: dict[nn.Module, Replacement] = {}
        if tiled:
            for module in (*parts.norms, *parts.mlps, *parts.other_mlps):
                forwards[module] = Replacement(self.own_code, module)
        for norm in parts.norms:
            if form := layer_parts.norm_form(norm):
                forwards[norm] = Replacement(self.normalize, norm, form)
        for mlp in parts.mlps:
            if activation := layer_parts.gate_activation(mlp):
                forwards[mlp] = Replacement(self.gated_mlp, mlp, activation)
        for module in (*parts.adapters, *parts.linears) if self.adds_to_grad or self.has_casts else parts.adapters:
            if kind_of(module) in (Kind.LORA, Kind.DENSE):
                forwards[module] = Replacement(self.project, module)
        patches: list[Patch] = [
            (each, "forward", ours) for each, ours in forwards.items() if "forward" not in vars(each)
        ]
        for owner in layer_parts.modules_with_own_rotary(parts):
            patches.append((owner, layer_parts.ROTARY, partial(_rotate, vars(owner)[layer_parts.ROTARY])))
        return patches

    def normalize(self, norm: Any, form: NormForm, /, *args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Residual):
            return self.normalize_residual(norm, form, args[0])
        weight: Any = getattr(norm, "weight", None)
        if len(args) != 1 or kwargs or not _fits_norm(args[0], weight):
            return self.own_code(norm, *args, **kwargs)
        states = args[0]
        if not _has_norm_kernel(weight):
            if self.tile_tokens is None and without_kernels.suits(states.device):
                return without_kernels.norm(states, weight, vars(norm)[form.epsilon], form.adds_one, form.rounds_last)
            return self.own_code(norm, states)
        settings = self.norm_settings(norm, form)
        # Gemma 3 normalizes queries and keys after it has put the heads first.
        if states.ndim == 4 and not states.is_contiguous() and states.transpose(1, 2).is_contiguous():
            return _functions().RMSNorm.apply(weight, states.transpose(1, 2), settings).transpose(1, 2)
        return _functions().RMSNorm.apply(weight, states.contiguous(), settings)

    def normalize_residual(self, norm: Any, form: NormForm, residual: Residual) -> Tensor:
        weight: Any = getattr(norm, "weight", None)
        states, addend = residual.states, residual.addend
        fits = states.is_contiguous() and (addend is None or _can_add(states, addend))
        if not (fits and _fits_norm(states, weight) and _has_norm_kernel(weight)):
            return self.normalize(norm, form, residual.value())
        settings = self.norm_settings(norm, form, residual.half)
        out, total = _functions().ResidualNorm.apply(weight, states, addend, settings)
        residual.states, residual.addend = total, None
        return out

    def norm_settings(self, norm: nn.Module, form: NormForm, half: torch.dtype | None = None) -> Any:
        epsilon = vars(norm)[form.epsilon]
        return _functions().NormSettings(epsilon, form.adds_one, form.rounds_last, self.adds_to_grad, half)

    def project(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        projection = self.read(module) if len(args) == 1 and not kwargs and _fit(args[0]) else None
        if projection and (projection.adapted or self.has_casts or torch.is_grad_enabled() and is_trained(projection)):
            states, autocast = args[0], autocast_dtype(args[0].device)
            if dtype := _output_dtype(projection, states, autocast):
                return linear(states, projection, autocast, self.adds_to_grad, self.shared).to(dtype)
        return type(module).forward(module, *args, **kwargs)

    def gated_mlp(self, mlp: nn.Module, activation: str, /, *args: Any, **kwargs: Any) -> Tensor:
        self.shared.forget()
        if len(args) != 1 or kwargs or not _fit(states := args[0]):
            return type(mlp).forward(mlp, *args, **kwargs)
        modules, autocast = map(children_of(mlp).get, layer_parts.PROJECTIONS), autocast_dtype(states.device)
        gate, up, down = (self.read(each) if each is not None and can_bypass(each) else None for each in modules)
        if gate and up and down and gate.width == up.width:
            dtypes = {_output_dtype(projection, states, autocast) for projection in (gate, up, down)}
            if len(dtypes) == 1 and (dtype := dtypes.pop()):
                gating = (_functions().TritonGating if runs_triton(states.device) else Gating)(activation)
                fused = GatedMLP(gate, up, down, gating, autocast, self.adds_to_grad, self.lean, self.tile_tokens)
                return fused(states).to(dtype)
        return self.in_tiles(mlp, partial(_gate_between_projections, mlp, activation), states)

    def own_code(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = partial(type(module).forward, module)
        if len(args) == 1 and not kwargs and _fit(args[0]):
            return self.in_tiles(module, forward, args[0])
        return forward(*args, **kwargs)

    def in_tiles(self, module: nn.Module, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        if self.tile_tokens is None or states.ndim not in (2, 3):
            return forward(states)
        size = max(1, self.tile_tokens // (len(states) if states.ndim == 3 else 1))
        if states.shape[-2] <= size or not self._can_tile(module, states.shape[-1]):
            return forward(states)
        if not torch.is_grad_enabled():
            return torch.cat([forward(tile) for tile in states.split(size, -2)], -2)
        # The backward pass recomputes a tile after the layer's patches are gone.
        inner = [(each, "forward", vars(each)["forward"]) for each in module.modules() if "forward" in vars(each)]

        def run(tile: Tensor) -> Tensor:
            with patched(inner):
                return forward(tile)

        # A CUDA graph can't save the generator's state, and a model that draws random numbers is never captured.
        random = not (states.is_cuda and torch.cuda.is_current_stream_capturing())
        tiles = states.split(size, -2)
        return torch.cat([checkpoint(run, tile, use_reentrant=False, preserve_rng_state=random) for tile in tiles], -2)

    def _can_tile(self, module: nn.Module, width: int) -> bool:
        # A hook would fire for each tile. ZeRO 3's and FSDP's gather weights, as often as all other processes must.
        if not all(map(can_bypass, module.modules())):
            return False
        key, known = (module, type(module).forward, module.training, width), self.parts.tokenwise
        if key not in known:
            known[key] = is_tokenwise(module, width)
        return known[key]


def _gate_between_projections(mlp: Any, activation: str, states: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(states), mlp.up_proj(states)
    if _fit_together(gate, up) and runs_triton(gate.device) and (gate.shape, gate.dtype) == (up.shape, up.dtype):
        product = _functions().Gate.apply(gate.contiguous(), up.contiguous(), activation)
    else:
        product = mlp.act_fn(gate) * up
    del gate, up  # as the model's own code lets go of them before the last projection
    return mlp.down_proj(product)


def _rotate(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    fits = len(args) == 4 and not kwargs and _fit_together(*args)
    if fits and ((has_kernel := runs_triton(args[0].device)) or without_kernels.suits(args[0].device)):
        query, key, cos, sin = args
        heads = query.ndim == key.ndim == 4 and query.shape[3] == key.shape[3]
        row = heads and cos.ndim == 3 and all(part.shape[::2] == cos.shape[:2] for part in (query, key))
        plain = (cos.shape, cos.dtype) == (sin.shape, sin.dtype) and not (cos.requires_grad or sin.requires_grad)
        if row and plain and len(cos) == 1:
            form = layer_parts.rotary_form(own, query.shape[3], cos.shape[2], tuple(part.dtype for part in args))
            if form and has_kernel:
                return tuple(_rotated(part, cos, sin, form) for part in (query, key))
            if form and form.width == query.shape[3] == cos.shape[2]:
                return without_kernels.rotate(query, key, cos, sin, form.keeps_dtype)
    return own(*args, **kwargs)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, form: RotaryForm) -> Tensor:
    dtype = states.dtype if form.keeps_dtype else torch.promote_types(states.dtype, cos.dtype)
    if dtype == torch.float32:
        dtype = autocast_dtype(states.device) or dtype  # which attention would round it to
    return _functions().Rotate.apply(states, cos, sin, form.width, dtype)


def _add(states: Tensor, addend: Tensor) -> Tensor:
    is_mixed = _can_add(states, addend) and states.dtype != addend.dtype
    return _functions().Add.apply(states, addend) if is_mixed else states + addend


def _can_add(states: Tensor, addend: Tensor) -> bool:
    """In a kernel, whose sum has the dtype of the states."""
    alike = _fit_together(states, addend) and states.shape == addend.shape
    return alike and states.dtype in (addend.dtype, torch.float32) and states.is_contiguous() and addend.is_contiguous()


def _fits_norm(states: Any, weight: Any) -> bool:
    return _fit_together(states, weight) and weight.shape == states.shape[-1:]


def _has_norm_kernel(weight: Tensor) -> bool:
    return runs_triton(weight.device) and weight.is_contiguous() and len(weight) <= _WIDEST_NORM


def _output_dtype(projection: Projection, states: Tensor, autocast: torch.dtype | None) -> torch.dtype | None:
    """That of the layer's own code, or None if that wouldn't multiply in the working precision."""
    if projection.weight is not None:
        return autocast or (states.dtype if projection.weight.dtype == states.dtype else None)
    # bitsandbytes returns its input's dtype, under autocast too.
    return states.dtype if (projection.compute_dtype or states.dtype) == (autocast or states.dtype) else None


def _fit(tensor: Any) -> bool:
    # A layer that its user compiled fuses these itself.
    plain = not torch.compiler.is_compiling() and type(tensor) in (Tensor, nn.Parameter)
    return plain and tensor.dtype in FLOATS and tensor.ndim > 0 and tensor.numel() > 0


def _fit_together(*tensors: Any) -> bool:
    return all(_fit(each) and each.device == tensors[0].device for each in tensors)


@cache
def _functions() -> ModuleType:
    from trl_fused.kernels.layer import functions

    return functions
