"""The inputs, the clock and the table that the head's and the loss modules' benchmarks share."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

SHAPES = {"qwen2-0.5b": (896, 151_936), "llama3-8b": (4096, 128_256)}
SEQUENCES, LENGTH = 16, 512


class Inputs(NamedTuple):
    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    ref_hidden: Tensor
    ref_weight: Tensor
    targets: Tensor  # [N]


def make_inputs(shape: str) -> Inputs:
    """bf16 inputs, with targets drawn from the reference's own distribution."""
    size, vocab = SHAPES[shape]
    torch.manual_seed(0)
    hidden = torch.randn(SEQUENCES * LENGTH, size, device="cuda").bfloat16()
    weight = (torch.randn(vocab, size, device="cuda") * 3 / size**0.5).bfloat16()
    ref_hidden = hidden + 0.01 * torch.randn_like(hidden)
    draws = [torch.multinomial((rows @ weight.t()).float().softmax(1), 1)[:, 0] for rows in ref_hidden.split(1024)]
    return Inputs(
        hidden.requires_grad_(), weight.requires_grad_(), ref_hidden, weight.detach().clone(), torch.cat(draws)
    )


def measure(jobs: dict[str, Callable[[], object]], rounds: int = 9) -> dict[str, tuple[float, float]]:
    """Median milliseconds and peak MiB above the inputs. The jobs take turns, so a drifting clock favours none."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    peaks = {}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            job()  # The timed call then follows its own kind, as in a training run.
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before, start = torch.cuda.memory_allocated(), time.perf_counter()
            job()
            torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
            peaks[name] = (torch.cuda.max_memory_allocated() - before) / 2**20
    return {name: (statistics.median(times[name][1:]), peaks[name]) for name in jobs}


def print_machine() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
