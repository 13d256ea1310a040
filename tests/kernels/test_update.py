"""AdamW on weights with low bits is AdamW on float32 weights, in PyTorch and in Triton."""

import pytest
import torch

from trl_fused.kernels.update.adamw import Rates, Slots, in_one_launch, in_pieces
from trl_fused.kernels.update.low_bits import joined, split_into

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = [torch.bfloat16, torch.float16]


def slots_of(weight):
    return Slots(
        weight, *(torch.zeros_like(weight, dtype=each) for each in (None, torch.int16, torch.bfloat16, torch.float32))
    )


def update(way, *arguments):
    (in_one_launch if way == "kernel" else in_pieces)(*arguments)


@pytest.mark.parametrize("dtype", HALF)
def test_split_value_is_the_nearest_and_comes_back(dtype):
    torch.manual_seed(0)
    whole = torch.cat([torch.randn(100_000), torch.tensor([0.0, -0.0, 1 - 1e-7, -2 + 1e-7])])
    weight, low = torch.empty_like(whole, dtype=dtype), torch.empty_like(whole, dtype=torch.int16)
    split_into(weight, low, whole)
    assert torch.equal(weight, whole.to(dtype))
    # Below 6e-5, fp16 has fewer bits of its own.
    torch.testing.assert_close(joined(weight, low), whole, rtol=2**-23, atol=0 if dtype == torch.bfloat16 else 3e-8)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("way", ["pieces", "kernel"])
def test_small_steps_add_up_as_in_float32(way, dtype):
    torch.manual_seed(0)
    starts = [(0.02 * torch.randn(size, device=DEVICE)).to(dtype) for size in ((3,), (2, 2048), (4101,))]
    weights, exact = [slots_of(each.clone()) for each in starts], [each.double() for each in starts]
    settings = dict(lr=1e-5, betas=(0.9, 0.99), eps=1e-8, weight_decay=10.0)
    optimizer = torch.optim.AdamW(exact, **settings)
    for step in range(1, 13):
        for slots, each in zip(weights, exact, strict=True):
            each.grad = slots.grad.copy_(1e-3 * torch.randn_like(each) + 1e-3).double()
        optimizer.step()
        update(way, weights, Rates.of(step, **settings))
    for slots, each, start in zip(weights, exact, starts, strict=True):
        whole = joined(slots.weight, slots.low)
        # The mean is kept in bf16, to 0.4%.
        assert (whole - each).norm() < 0.004 * (each - start).norm() and torch.equal(slots.weight, whole.to(dtype))


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("way", ["pieces", "kernel"])
def test_weight_that_was_zeroed_stays_finite_and_a_nan_shows(way, dtype):
    slots = slots_of(torch.zeros(8, dtype=dtype, device=DEVICE))
    slots.low.fill_(-5)
    slots.grad[0] = torch.nan
    update(way, [slots], Rates.of(1, 1e-3, (0.9, 0.999), 1e-8, 0))
    assert slots.weight[0].isnan() and not slots.weight[1:].any()


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("way", ["pieces", "kernel"])
def test_factor_acts_as_clipping_the_gradients_first(way, dtype):
    torch.manual_seed(0)
    start, grad = torch.randn(2, 3000, device=DEVICE).to(dtype)
    factor, rates = torch.tensor(0.37, device=DEVICE, dtype=dtype), Rates.of(2, 1e-3, (0.9, 0.999), 1e-8, 0.1)
    first, within = (
        slots_of(start.clone())._replace(grad=grad * factor),
        slots_of(start.clone())._replace(grad=grad.clone()),
    )
    update(way, [first], rates)
    update(way, [within], rates, factor)
    assert all(torch.equal(first[index], within[index]) for index in (0, 2, 3, 4))
