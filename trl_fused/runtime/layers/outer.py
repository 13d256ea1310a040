"""Fused functions for the parts around a decoder's layers: the embedding and the last norm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from trl_fused.compat.patching import patched, replaced
from trl_fused.kernels.layer.embedding import Embedding
from trl_fused.model.anatomy import Anatomy
from trl_fused.runtime.layers.kernels import layer_kernels


@contextmanager
def outer_kernels(anatomy: Anatomy, adds_to_grad: bool) -> Iterator[None]:
    tables = [each for each in anatomy.embeddings if adds_to_grad and "forward" not in vars(each)]
    patches = [(each, "forward", partial(_embed, each)) for each in tables]
    with patched(patches), layer_kernels(anatomy.outer_parts, adds_to_grad):
        yield


def _embed(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass, such as Gemma's, does more around the look-up."""
    with replaced(nn.functional, "embedding", partial(_look_up, nn.functional.embedding, module.weight)):
        return type(module).forward(module, *args, **kwargs)


def _look_up(own: Callable[..., Tensor], weight: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Takes the call as `nn.Embedding` makes it, without `max_norm`, `scale_grad_by_freq` or `sparse`."""
    is_plain = len(args) == 7 and args[1] is weight and args[3] is None and not any(args[5:])
    if is_plain and type(weight) is nn.Parameter and weight.grad is not None:
        return Embedding.apply(*args[:3])
    return own(*args, **kwargs)
