"""The fused linear layer and gated MLP against their formulas in float64."""

from functools import partial

import pytest
import tiny
import torch
from torch.nn.functional import gelu, silu

from trl_fused.compat.linears import Projection
from trl_fused.kernels.layer import mlp as fused_mlp
from trl_fused.kernels.layer.gating import Gating
from trl_fused.kernels.layer.linear import linear
from trl_fused.kernels.layer.mlp import GatedMLP
from trl_fused.kernels.layer.shared_input import SharedInput

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The dtypes of the states and the weight, of the adapter, and of autocast.
PRECISIONS = {
    "float32": (torch.float32, torch.float32, None),
    "bfloat16": (torch.bfloat16, torch.bfloat16, None),
    "float32 adapter": (torch.bfloat16, torch.float32, None),
    "autocast": (torch.float32, torch.float32, torch.bfloat16),
    "autocast to another half": (torch.bfloat16, torch.float32, torch.float16),
}
SILU = Gating("silu")
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # Triton's interpreter has no bf16.


def draw(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape)).to(DEVICE, dtype).requires_grad_()


def make_projection(inputs, outputs, dtype=torch.float32, adapter_dtype=torch.float32, bias=True, lora=True, rank=8):
    base = (
        outputs,
        draw(outputs, inputs, dtype=dtype, scale=inputs**-0.5),
        draw(outputs, dtype=dtype) if bias else None,
    )
    factors = (
        draw(rank, inputs, dtype=adapter_dtype, scale=inputs**-0.5),
        draw(outputs, rank, dtype=adapter_dtype, scale=0.2),
    )
    return Projection(*base, *factors, 1.5, adapted=True) if lora else Projection(*base)


def make_mlp(width=64, wide=96, **settings):
    return [make_projection(*shape, **settings) for shape in [(width, wide), (width, wide), (wide, width)]]


def plain_linear(states, projection, cast):
    weight, bias, lora_a, lora_b = (None if each is None else cast(each) for each in projection.parameters)
    out = torch.nn.functional.linear(cast(states), weight, bias)
    if lora_a is None:
        return out
    return (out + cast(states).to(lora_a.dtype) @ lora_a.T @ lora_b.T * projection.scale).to(out.dtype)


def plain_mlp(states, projections, activation, cast):
    gate, up = (plain_linear(states, each, cast) for each in projections[:2])
    return plain_linear(activation(gate) * up, projections[2], cast)


def assert_as_exact_as_eager(fused, plain, states, projections, autocast):
    """Over two backward passes, the output and every gradient are within twice eager PyTorch's error."""
    leaves = [states, *(each for part in projections for each in part.parameters if each is not None)]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]

    def run(function):
        for leaf in leaves:
            leaf.grad = None
        for seed in range(2):
            out = function()
            out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(seed)).bfloat16().to(out))
        return [out.detach(), *(leaf.grad for leaf in leaves)]

    actual, eager = run(fused), run(partial(plain, lambda tensor: tensor.to(autocast or tensor.dtype)))
    doubles = {leaf: leaf.detach().double().requires_grad_() for leaf in leaves}
    out = run(partial(plain, lambda tensor: doubles.get(tensor, tensor.double())))[0]
    for ours, own, truth in zip(actual, eager, [out, *(each.grad for each in doubles.values())], strict=True):
        assert ours.dtype == own.dtype
        assert (ours - truth).norm() <= 2 * (own - truth).norm() + 1e-6 * truth.norm()


@pytest.mark.parametrize("adds_to_grad", [False, True])
@pytest.mark.parametrize(("bias", "lora"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_linear(precision, bias, lora, adds_to_grad):
    torch.manual_seed(0)
    dtype, adapter_dtype, autocast = PRECISIONS[precision]
    states, projection = draw(2, 19, 64, dtype=dtype), make_projection(64, 88, dtype, adapter_dtype, bias, lora)
    fused = partial(linear, states, projection, autocast, adds_to_grad)
    plain = partial(plain_linear, states, projection)
    assert_as_exact_as_eager(fused, plain, states, [projection], autocast)


@pytest.mark.parametrize("adds_to_grad", [False, True])
@pytest.mark.parametrize(("lean", "tile_tokens"), [(False, None), (True, None), (False, 3), (True, 16)])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_mlp(precision, lean, tile_tokens, adds_to_grad):
    torch.manual_seed(0)
    dtype, adapter_dtype, autocast = PRECISIONS[precision]
    states, projections = draw(2, 19, 64, dtype=dtype), make_mlp(dtype=dtype, adapter_dtype=adapter_dtype)
    mlp = GatedMLP(*projections, Gating("gelu_tanh"), autocast, adds_to_grad, lean, tile_tokens)
    plain = partial(plain_mlp, states, projections, partial(gelu, approximate="tanh"))
    assert_as_exact_as_eager(partial(mlp, states), plain, states, projections, autocast)


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("trained", ["states", "weight", "bias", "lora_a", "lora_b"])
def test_any_one_tensor_can_be_trained_alone(trained, lean):
    torch.manual_seed(0)
    states, projections = draw(21, 64).requires_grad_(trained == "states"), make_mlp()
    for projection in projections:
        for name in ("weight", "bias", "lora_a", "lora_b"):
            getattr(projection, name).requires_grad_(name == trained)
    mlp, first = GatedMLP(*projections, SILU, lean=lean, tile_tokens=8), projections[0]
    assert_as_exact_as_eager(
        partial(mlp, states), partial(plain_mlp, states, projections, silu), states, projections, None
    )
    assert_as_exact_as_eager(
        partial(linear, states, first), partial(plain_linear, states, first), states, [first], None
    )


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width"), [(7, 64), *([(24, 4096), (1500, 896), (5000, 4096)] * (DEVICE == "cuda"))]
)
def test_adapter_with_b_of_zero_changes_no_bit(tokens, width, bias):
    torch.manual_seed(0)
    states, fresh = (
        draw(tokens, width, dtype=torch.bfloat16),
        make_mlp(width, 7 * width // 2, dtype=torch.bfloat16, bias=bias),
    )
    fresh = [each._replace(lora_b=torch.zeros_like(each.lora_b)) for each in fresh]
    off = [each._replace(lora_a=None, lora_b=None) for each in fresh]
    policy = GatedMLP(*fresh, SILU, torch.bfloat16)(states), linear(states, fresh[0], torch.bfloat16)
    with torch.no_grad():
        reference = GatedMLP(*off, SILU, torch.bfloat16)(states), linear(states, off[0], torch.bfloat16)
    assert all(map(torch.equal, policy, reference))


def frozen_mlp(width, wide, dtype, **settings):
    projections = make_mlp(width, wide, dtype=dtype, **settings)
    for each in (each for projection in projections for each in projection.parameters[:2] if each is not None):
        each.requires_grad_(False)
    return projections


def triton_gating(activation):
    return pytest.importorskip("trl_fused.kernels.layer.functions").TritonGating(activation)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
@pytest.mark.parametrize(
    ("activation", "rank", "lean", "tile_tokens", "adds_to_grad"),
    [("silu", 16, False, None, True), ("gelu_tanh", 4, True, None, False), ("silu", 24, False, 100, True)],
)
@pytest.mark.parametrize("shape", [(150, 64, 88), *[(3000, 512, 4872)] * (DEVICE == "cuda")])
def test_gating_takes_the_adapters_products(shape, activation, rank, lean, tile_tokens, adds_to_grad):
    torch.manual_seed(0)
    states, projections = draw(*shape[:2], dtype=HALF), frozen_mlp(*shape[1:], HALF, rank=rank)
    mlp = GatedMLP(*projections, triton_gating(activation), HALF, adds_to_grad, lean, tile_tokens)
    assert mlp.folds_adapters([each.to(HALF) for part in projections for each in part.parameters[2:]], HALF)
    plain = partial(plain_mlp, states, projections, silu if activation == "silu" else partial(gelu, approximate="tanh"))
    assert_as_exact_as_eager(partial(mlp, states), plain, states, projections, HALF)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
@pytest.mark.parametrize("shape", [(70, 64, 88), *[(2048, 4096, 14_336)] * (DEVICE == "cuda")])
def test_folded_adapter_with_b_of_zero_changes_no_bit(shape):
    torch.manual_seed(0)
    states, gating = draw(*shape[:2], dtype=HALF), triton_gating("silu")
    fresh = [each._replace(lora_b=torch.zeros_like(each.lora_b)) for each in frozen_mlp(*shape[1:], HALF)]
    off = [each._replace(lora_a=None, lora_b=None) for each in fresh]
    assert torch.equal(GatedMLP(*fresh, gating, HALF)(states), GatedMLP(*off, gating, HALF)(states.detach()))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_layers_that_share_an_input_sum_its_gradient(precision):
    torch.manual_seed(0)
    dtype, adapter_dtype, autocast = PRECISIONS[precision]
    states = draw(2, 19, 64, dtype=dtype)
    projections = [make_projection(64, width, dtype, adapter_dtype, lora=width > 16) for width in (88, 16, 24)]

    def fused():
        shared = SharedInput()
        outputs = [linear(states, each, autocast, True, shared) for each in projections]
        assert len({each.grad_fn.next_functions[0][0] for each in outputs}) == 1
        return torch.cat([*outputs, states.to(outputs[0].dtype)], 2)

    def plain(cast):
        return torch.cat([*(plain_linear(states, each, cast) for each in projections), cast(states)], 2)

    assert_as_exact_as_eager(fused, plain, states, projections, autocast)


def test_input_that_was_written_to_is_cast_again():
    states, projection, shared = draw(5, 64).detach(), make_projection(64, 88), SharedInput()
    linear(states, projection, torch.bfloat16, True, shared)
    again = linear(states.mul_(2), projection, torch.bfloat16, True, shared)
    assert torch.equal(again, linear(states, projection, torch.bfloat16))


def test_gradient_is_added_in_place_and_autograd_gets_nothing():
    states, projection = draw(5, 64), make_projection(64, 88)
    expected = torch.autograd.grad(plain_linear(states, projection, lambda tensor: tensor).sum(), projection.parameters)
    buffers = [torch.ones_like(each) for each in projection.parameters[:3]]
    for parameter, buffer in zip(projection.parameters, buffers, strict=False):
        parameter.grad = buffer
    out = linear(states, projection, adds_to_grad=True)
    assert tiny.handed_to_autograd(out.sum(), projection.parameters) == [False] * 3 + [True]
    torch.testing.assert_close([*(buffer - 1 for buffer in buffers), projection.parameters[3].grad], list(expected))


@pytest.mark.parametrize(("lean", "expected"), [(False, [21 * 64, 21 * 96, 21 * 96]), (True, [21 * 64])])
def test_mlp_keeps_only_its_input_and_gate_and_up(lean, expected):
    out = GatedMLP(*make_mlp(lora=False), SILU, torch.bfloat16, lean=lean)(draw(21, 64))
    assert [each.numel() for each in out.grad_fn.saved_tensors if each is not None] == expected


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("tiles", [[256, 256, 88], [512]])
def test_default_tiles_bound_the_wide_tensors(monkeypatch, tiles, grad):
    monkeypatch.setattr(fused_mlp, "_TILE_ELEMENTS", 300 * 96)
    rows = []

    class Watched(Gating):
        def forward(self, gate, up):
            rows.append(len(gate))
            return super().forward(gate, up)

    with torch.set_grad_enabled(grad):
        GatedMLP(*make_mlp(), Watched("silu"))(draw(sum(tiles), 64))
    assert rows == tiles


@pytest.mark.parametrize("lean", [False, True])
def test_graph_can_run_backward_twice_and_its_output_can_be_changed_in_place(lean):
    states, projections = draw(1, 9, 64), make_mlp()
    out = GatedMLP(*projections, SILU, lean=lean)(states).add_(states)
    (expected,) = torch.autograd.grad((plain_mlp(states, projections, silu, lambda each: each) + states).sum(), states)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(out.sum(), states, retain_graph=True)[0], expected, rtol=0, atol=1e-4
        )


def test_parameter_changed_before_the_backward_pass_is_an_error():
    states, projections = draw(5, 64), make_mlp()
    outputs = linear(states, projections[0]), GatedMLP(*projections, SILU)(states)
    with torch.no_grad():
        projections[0].weight.mul_(2)
    for out in outputs:
        with pytest.raises(RuntimeError, match="changed in place"):
            out.sum().backward()
