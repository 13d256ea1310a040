"""What a device can do. Where versions and drivers differ, it is tried and not looked up."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.util import find_spec

import psutil
import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)  # what the kernels take
_TRYING = threading.Lock()


def try_triton_meanwhile(device: torch.device) -> None:
    """Its first launch takes seconds, most of them outside Python."""
    if device.type == "cuda":
        threading.Thread(target=runs_triton, args=(device,)).start()


@cache
def runs_triton(device: torch.device) -> bool:
    """True on NVIDIA GPUs from Ampere on, if Triton can build a launcher, for which it needs a C compiler."""
    with _TRYING:
        return _launches(device)


@cache
def _launches(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    if not (nvidia and find_spec("triton") and torch.cuda.get_device_capability(device)[0] >= 8):
        return False
    try:
        from trl_fused.compat.triton_trial import launch

        launch(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(f"Triton can't launch a kernel, so PyTorch's slower operations run: {error}", stacklevel=2)
        return False
    return True


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs and some of Intel's have no float64."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).exp()
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None while autocast is off."""
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def uses_tf32() -> bool:
    """Whether float32 matrix products on CUDA round their operands."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """For shapes that may not come again: SDPA prefers cuDNN on recent GPUs, which compiles a plan for each."""
    backends = torch.backends.cuda
    before = backends.cudnn_sdp_enabled()
    # Only the math back end is sure to take any call in its place.
    backends.enable_cudnn_sdp(before and not backends.math_sdp_enabled())
    try:
        yield
    finally:
        backends.enable_cudnn_sdp(before)


def without_onednn() -> AbstractContextManager[None]:
    return torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)


@cache
def multiplies_natively(device: torch.device, dtype: torch.dtype) -> bool:
    """For a GPU. Before Ampere, bf16 is emulated, and can't be given a float32 result."""
    return dtype != torch.bfloat16 or torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8


def free_bytes(device: torch.device) -> float:
    """What this process can still allocate, with what its allocator holds unused."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return psutil.virtual_memory().available
    free, total = module.mem_get_info(device)
    share = module.get_per_process_memory_fraction(device.index) if device.type == "cuda" else 1.0
    return min(free + module.memory_reserved(device), share * total) - module.memory_allocated(device)


def random_state(device: torch.device) -> list[torch.Tensor]:
    """Of the CPU's generator, and of the device's."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def set_random_state(device: torch.device, state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


def drew_numbers(device: torch.device, before: list[torch.Tensor]) -> bool:
    return not all(map(torch.equal, before, random_state(device)))
