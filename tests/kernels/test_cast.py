"""Casting many tensors at once gives the bits of `Tensor.to`."""

import pytest
import torch

from trl_fused.kernels.cast.api import Caster

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EDGES = [0.0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e-7, 3.4e38, -torch.inf]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["as chosen", "kernel"])
def test_copies_follow_their_sources_only_when_stale(way, dtype):
    caster = Caster()
    if way == "kernel":
        pytest.importorskip("triton")
    cast = caster.in_one_launch if way == "kernel" else caster
    torch.manual_seed(0)
    for size in (2**15 + 2056, 24):  # Other tensors need another table.
        sources = [torch.randn(size, device=DEVICE), torch.tensor(EDGES, device=DEVICE)]
        room = [torch.full((len(each) + 8,), 7, dtype=dtype, device=DEVICE) for each in sources]
        pairs = [(source, each[:-8]) for source, each in zip(sources, room, strict=True)]
        cast(pairs, torch.tensor(False, device=DEVICE))
        assert all((each == 7).all() for each in room)
        cast(pairs, torch.tensor(True, device=DEVICE))
        assert all(torch.equal(copy.view(torch.int16), source.to(dtype).view(torch.int16)) for source, copy in pairs)
        assert all((each[-8:] == 7).all() for each in room)


def test_tensors_of_any_size_and_layout():
    whole = torch.randn(64, device=DEVICE)
    sources = [whole, whole[:3], whole[1:9], whole[::2], whole.view(8, 8).t()]
    pairs = [(each, torch.empty_like(each, dtype=torch.bfloat16)) for each in sources]
    Caster()(pairs)
    assert all(torch.equal(copy, source.bfloat16()) for source, copy in pairs)
