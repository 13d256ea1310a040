"""Finds what mixes tokens in a decoder layer, besides attention."""

from collections.abc import Iterable, Iterator

from torch import nn

from trl_fused.compat.linears import is_adapter


def find_mixers(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Each known recurrent mixer begins with a short convolution. The check finds any that doesn't by its leak."""
    return list(dict.fromkeys(mixer for layer in layers for child in layer.children() for mixer in _owners(child)))


def reach(mixers: Iterable[nn.Module]) -> int:
    """How many earlier tokens their convolutions see."""
    convolutions = (each for mixer in mixers for each in mixer.modules() if isinstance(each, nn.Conv1d))
    return max((each.kernel_size[0] - 1) * each.dilation[0] for each in convolutions)


def _owners(module: nn.Module) -> Iterator[nn.Module]:
    if any(map(_convolves, module.children())):
        yield module
    else:
        yield from (owner for child in module.children() for owner in _owners(child))


def _convolves(module: nn.Module) -> bool:
    """Also within one of PEFT's wrappers."""
    inner = module.base_layer if is_adapter(module) else getattr(module, "original_module", module)
    return isinstance(inner, nn.Conv1d)
