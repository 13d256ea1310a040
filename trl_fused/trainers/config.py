"""The fields that every config adds to TRL's."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trl_fused.plan.facts import Request

if TYPE_CHECKING:
    Switch = bool | str
    Size = float | str
else:
    # The argument parser takes one type for a flag, and these flags also take "auto".
    Switch = Size = str

_SWITCHES = ("packing", "cuda_graphs", "compile")
_SIZES = ("workspace_mib", "activation_mib")
OVERRIDES = tuple(f"fused_{name}" for name in (*_SWITCHES, *_SIZES))


def _auto(help: str) -> Any:
    return field(default="auto", metadata={"help": help})


@dataclass
class FusedFields:
    use_fused_loss: bool = field(
        default=False,
        metadata={"help": "Never build full logits, and switch on every speed-up that is exact for the model."},
    )
    fused_packing: Switch = _auto("auto, true or false: drop padding, and compute each prompt once.")
    fused_cuda_graphs: Switch = _auto("auto, true or false: replay the decoder and the head from CUDA graphs.")
    fused_compile: Switch = _auto("auto, true or false: compile the decoder layers. Auto does so in long runs.")
    fused_workspace_mib: Size = _auto("auto, or the scratch memory of the fused head in MiB; inf lifts the bound.")
    fused_activation_mib: Size = _auto("auto, or the most that a step's activations may take in MiB; inf lifts it.")

    def __post_init__(self) -> None:
        read_request(self)
        super().__post_init__()  # type: ignore[misc]


def read_request(args: Any) -> Request:
    """Also takes TRL's own configs, which ask for nothing fused."""
    if not isinstance(args, FusedFields):
        return Request(fused=False)
    switches: dict[str, Any] = {
        name: _read_switch(f"fused_{name}", getattr(args, f"fused_{name}")) for name in _SWITCHES
    }
    sizes: dict[str, Any] = {name: _read_size(f"fused_{name}", getattr(args, f"fused_{name}")) for name in _SIZES}
    request = Request(args.use_fused_loss, **switches, **sizes)
    forced = [f"fused_{name}" for name in (*_SWITCHES, *_SIZES) if getattr(request, name)]
    if forced and not request.fused:
        raise ValueError(f"{forced[0]} only applies with use_fused_loss=True. Set that, or leave it at 'auto'.")
    if request.fused and getattr(args, "torch_compile", False):
        raise ValueError("torch_compile can't be combined with use_fused_loss. Use fused_compile=True in its place.")
    return request


def _read_switch(name: str, value: object) -> bool | None:
    meanings = {"auto": None, "true": True, "false": False}
    if str(value).lower() not in meanings:
        raise ValueError(f"{name} is {value!r}; it must be 'auto', True or False.")
    return meanings[str(value).lower()]


def _read_size(name: str, value: Any) -> float | None:
    if value == "auto":
        return None
    try:
        if float(value) > 0 and not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} is {value!r}; it must be 'auto' or a positive number of MiB.")
