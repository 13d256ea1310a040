"""The paths of a GPU without our kernels, forced on the CPU or on any GPU."""

import architectures
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trl_fused
from trl_fused.compat import devices
from trl_fused.compat.scaler import unscale_any_gradients
from trl_fused.kernels.layer import without_kernels
from trl_fused.runtime.layers import attention, batched, kernels


@pytest.fixture
def calls(monkeypatch):
    own, made = batched.scaled_dot_product_attention, []
    monkeypatch.setattr(attention, "_takes_batches", lambda query, value: True)
    monkeypatch.setattr(without_kernels, "suits", lambda device: True)
    monkeypatch.setattr(kernels, "runs_triton", lambda device: False)
    monkeypatch.setattr(batched, "scaled_dot_product_attention", lambda *a, **k: made.append(1) or own(*a, **k))
    return made


@pytest.mark.parametrize("most", [64, batched.MOST_TOKENS])
@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen2", dict(num_key_value_heads=2)), ("gemma3_text", {}), ("olmo2", {})]
)
def test_batched_attention_is_the_models_own(kind, settings, most, calls, monkeypatch):
    monkeypatch.setattr(batched, "MOST_TOKENS", most)
    monkeypatch.setattr(batched, "_MOST_KEPT", most / 1000)
    assert architectures.compare(architectures.build(kind, **settings)).packing and calls


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_batched_attention_under_recomputation_gives_the_unfused_run(gpu, calls, tmp_path):
    tiny.reset_accelerate()
    settings = dict(rows=tiny.pairs(longest=40), use_cpu=not gpu, bf16=gpu)
    fused = tiny.trainer("DPO", "fused", tmp_path, fused_activation_mib=0.1, **settings)
    assert "recomputes nothing" not in str(fused.plan)
    same = tiny.assert_close_in_bf16 if gpu else tiny.assert_same_run
    same(tiny.outcome(fused), tiny.run("DPO", "unfused", tmp_path, **settings))
    tiny.reset_accelerate()
    assert calls


def test_batched_attention_takes_no_more_operations_for_longer_rows_and_never_waits(calls):
    def operations(length):
        seen = []

        class Listing(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                seen.append(operation.overloadpacket.__name__)
                return operation(*args, **kwargs or {})

        examples = [[dict(input_ids=[5 + n] * length, loss_mask=[0] * (length - 1) + [1])] for n in range(4)]
        engine.score(examples)
        with Listing():
            engine.score(examples)
        return seen

    engine = trl_fused.Engine(tiny.model())
    short, long = operations(64), operations(1024)
    assert len(long) <= len(short) and "nonzero" not in long


@pytest.mark.filterwarnings("ignore:This GPU")
@pytest.mark.parametrize(("chip", "given", "fp16"), [(7, {}, True), (8, {}, False), (7, dict(bf16=False), False)])
def test_fp16_is_the_default_where_bf16_is_missing(chip, given, fp16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (chip, 5))
    monkeypatch.setattr(devices, "multiplies_natively", devices.multiplies_natively.__wrapped__)
    monkeypatch.setattr("trl.DPOConfig.__post_init__", lambda self: None)
    args = trl_fused.DPOConfig(**given)
    assert (args.fp16, args.bf16) == (fp16, given.get("bf16"))


@pytest.mark.parametrize("worst", [3.0, torch.inf, torch.nan])
@pytest.mark.parametrize("others", [[], [torch.float32]])
def test_loss_scaler_takes_bf16_gradients(worst, others):
    weights = [torch.nn.Parameter(torch.zeros(2, dtype=dtype)) for dtype in (*others, torch.bfloat16)]
    for weight in weights:
        weight.grad = torch.full_like(weight, 8.0)
    weights[-1].grad[1] = worst
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(weights)
    (found,) = unscale_any_gradients(scaler, optimizer, torch.tensor(0.25), torch.tensor(0.0), False).values()
    assert [each.grad[0].item() for each in weights] == [2.0] * len(weights) and found == (worst != 3.0)


def test_bf16_weights_under_fp16_stay_fused_and_close_to_the_models_own_pass():
    model, examples = tiny.model().bfloat16(), tiny.examples()
    with torch.autocast("cpu", torch.float16):
        own = sum(tiny.weighted_loss(index, tiny.own_logps(model, each)) for index, each in enumerate(examples))
        (engine := trl_fused.Engine(model)).forward_backward(examples, tiny.weighted_loss)
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(own, list(model.parameters()))]).float()
    assert engine.plan.packing and (architectures.gradient_of(model) - expected).norm() < 0.03 * expected.norm()
