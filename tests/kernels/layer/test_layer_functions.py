"""The Triton kernels against transformers' own code. Without a GPU they run in Triton's interpreter."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import gelu, silu
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama
from transformers.models.olmo2 import modeling_olmo2
from transformers.models.phi3 import modeling_phi3

from trl_fused.kernels.layer.gating import Gating

functions = pytest.importorskip("trl_fused.kernels.layer.functions")
# The interpreter's NumPy warns of infinities that the kernels rely on or mask.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = [torch.float16, torch.bfloat16] if DEVICE == "cuda" else [torch.float16]  # The interpreter has no bf16.
# Of the activations and of the weight or the angles.
DTYPES = [(torch.float32,) * 2, *((half, other) for half in HALVES for other in (half, torch.float32))]
# Each class, whether it adds 1 to its weight, and whether it rounds last.
NORMS = {
    "llama": (modeling_llama.LlamaRMSNorm, False, False),
    "olmo2": (modeling_olmo2.Olmo2RMSNorm, False, True),
    "gemma": (Gemma3RMSNorm, True, True),
}
# Each module, the share of a head that turns, the share that cos is wide, and whether the dtype is kept.
ROTARIES = {
    "llama": (modeling_llama, 1, 1, False),
    "olmo2": (modeling_olmo2, 1, 1, True),
    "gpt-oss": (modeling_gpt_oss, 1, 0.5, False),
    "a quarter": (modeling_phi3, 0.25, 0.25, False),
    "three quarters": (modeling_phi3, 0.75, 0.75, False),
}
ACTIVATIONS = {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}


def own_norm(states, weight, eps, kind=modeling_llama.LlamaRMSNorm):
    return torch.func.functional_call(kind(len(weight), eps), {"weight": weight}, states)


def fused_norm(states, weight, eps, form=()):
    return functions.RMSNorm.apply(weight, states, functions.NormSettings(eps, *form))


def own_rotary(states, cos, sin, module=modeling_llama):
    return module.apply_rotary_pos_emb(states, states, cos, sin)[0]


def own_gating(gate, up, activation):
    # In float32, 1 + tanh cancels in GELU's tail, where the kernel's sigmoid doesn't.
    return ACTIVATIONS[activation](gate.double()).to(gate.dtype) * up


def assert_stands_for(kernel, own, leaves, *constants):
    """The output rounds as PyTorch's does, and the gradients are within twice PyTorch's error against float32."""

    def run(function, widen=lambda tensor: tensor):
        inputs = [widen(leaf).detach().requires_grad_() for leaf in leaves]
        out = function(*inputs, *(widen(each) if torch.is_tensor(each) else each for each in constants))
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
        return out, torch.autograd.grad(out, inputs, upstream)

    (actual, grads), (expected, own_grads), (_, truths) = run(kernel), run(own), run(own, torch.Tensor.float)
    assert actual.dtype == expected.dtype
    if leaves[0].dtype == torch.float32:
        torch.testing.assert_close(actual, expected)
    else:
        # Summing in another order, or another exponential, may tip a rare rounding.
        assert (actual != expected).sum() <= 1 + 0.002 * actual.numel()
        torch.testing.assert_close(actual, expected, rtol=2 * torch.finfo(leaves[0].dtype).eps, atol=1e-6)
    for grad, own_grad, truth in zip(grads, own_grads, truths, strict=True):
        assert (grad - truth).norm() <= 2 * (own_grad - truth).norm() + 1e-5 * truth.norm()
    return actual, expected


def draw(*shape, dtype):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.mark.parametrize(("dtype", "weight_dtype"), DTYPES)
@pytest.mark.parametrize(("rows", "width", "eps"), [(1, 64, 0.1), (70, 100, 0.0), (9, 896, 1e-6), (5, 5120, 0.1)])
@pytest.mark.parametrize("family", NORMS)
def test_norm(family, rows, width, eps, dtype, weight_dtype, monkeypatch):
    monkeypatch.setattr(functions, "_NORM_PROGRAMS", 2)
    torch.manual_seed(0)
    (kind, *form), leaves = NORMS[family], [3 * draw(1, rows, width, dtype=dtype), draw(width, dtype=weight_dtype)]
    assert_stands_for(partial(fused_norm, form=form), partial(own_norm, kind=kind), leaves, eps)


def test_frozen_norm_gives_the_gradient_of_its_input():
    torch.manual_seed(0)
    states, weight = draw(70, 100, dtype=torch.float32), draw(100, dtype=torch.float32)
    assert_stands_for(fused_norm, own_norm, [states], weight, 0.1)


@pytest.mark.parametrize(("addend_dtype", "dtype"), DTYPES)
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("family", NORMS)
def test_norm_of_a_residual_sum(family, adds, dtype, addend_dtype):
    torch.manual_seed(0)
    (kind, *form), half = NORMS[family], addend_dtype
    leaves = [draw(9, 100, dtype=half)] * adds + [3 * draw(9, 100, dtype=dtype), draw(100, dtype=dtype)]

    def kernel(*tensors):
        *addend, states, weight = tensors
        settings = functions.NormSettings(0.1, *form, half=half)
        out, total = functions.ResidualNorm.apply(weight, states, addend[0] if adds else None, settings)
        assert out.dtype == half and torch.equal(total, sum(addend, states))
        return torch.stack([out, total.to(half)])

    def own(*tensors):
        *addend, states, weight = tensors
        total, is_truth = sum(addend, states), tensors[0].dtype != leaves[0].dtype
        return torch.stack([own_norm(total, weight, 0.1, kind), total]).to(torch.float32 if is_truth else half)

    assert_stands_for(kernel, own, leaves)


@pytest.mark.parametrize("half", HALVES)
def test_half_precision_is_added_to_float32(half):
    leaves = [draw(3, 11, 100, dtype=torch.float32), draw(3, 11, 100, dtype=half)]
    assert torch.equal(*assert_stands_for(functions.Add.apply, torch.add, leaves))


@pytest.mark.parametrize("family", ROTARIES)
@settings(max_examples=8)
@given(
    dtypes=st.sampled_from(DTYPES),
    heads=st.sampled_from([1, 3]),
    tokens=st.integers(1, 50),
    size=st.sampled_from([64, 72]),
    layout=st.sampled_from(["tokens first", "heads first", "part of a fused projection", "size first", "odd strides"]),
)
def test_rotary_embedding(family, dtypes, heads, tokens, size, layout):
    torch.manual_seed(0)
    module, turned, angles, keeps_dtype = ROTARIES[family]
    states = {
        "tokens first": draw(1, tokens, heads, size, dtype=dtypes[0]).transpose(1, 2),
        "heads first": draw(1, heads, tokens, size, dtype=dtypes[0]),
        "part of a fused projection": draw(1, tokens, heads + 2, size, dtype=dtypes[0])[:, :, 2:].transpose(1, 2),
        "size first": draw(1, size, heads, tokens, dtype=dtypes[0]).permute(0, 2, 3, 1),
        "odd strides": draw(1, heads, tokens, size + 3, dtype=dtypes[0])[..., :size],
    }[layout]
    cos, sin = draw(2, 1, tokens, int(angles * size), dtype=dtypes[1])

    def kernel(*args):
        return functions.Rotate.apply(*args, int(turned * size), args[0].dtype if keeps_dtype else dtypes[1])

    assert torch.equal(*assert_stands_for(kernel, partial(own_rotary, module=module), [states], cos, sin))


def test_rotary_embedding_takes_a_broadcast_gradient():
    states, cos, sin = draw(1, 3, 5, 8, dtype=torch.float32).requires_grad_(), *draw(2, 1, 5, 8, dtype=torch.float32)
    upstream = draw(8, dtype=torch.float32).expand_as(states)
    outputs = (functions.Rotate.apply(states, cos, sin, 8, torch.float32), own_rotary(states, cos, sin))
    torch.testing.assert_close(*(torch.autograd.grad(out, states, upstream) for out in outputs))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("rows", "width"), [(1, 48), (37, 301)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gating(activation, rows, width, dtype):
    torch.manual_seed(0)
    gate, up = 3 * draw(2, rows, width, dtype=dtype)
    gate[0, :2] = torch.tensor([-200, 200])
    assert_stands_for(functions.Gate.apply, own_gating, [gate, up], activation)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", [Gating, functions.TritonGating])
def test_gating_backward_repeats_the_product_and_may_overwrite_its_input(kind, activation, dtype):
    torch.manual_seed(0)
    gating, (grad, gate, up) = kind(activation), draw(3, 9, 304, dtype=dtype)
    up_grad, product = torch.empty_like(up), torch.empty_like(up)
    gate_grad = gating.backward(grad, gate, up, up_grad, None)
    torch.testing.assert_close(gating.backward(grad, gate, up, grad, product), gate_grad)
    assert torch.equal(grad, up_grad) and torch.equal(product, gating.forward(gate, up))


def test_kernels_compile_for_a_gpu_and_not_again_for_another_token_count():
    # In a process of its own: kernels defined under the interpreter can't be compiled.
    script, environment = Path(__file__).with_name("compile_layer_kernels.py"), os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    first, last = json.loads(run.stdout)
    norms, adapted = {"norm": 3, "norm_backward": 3}, {"adapted_gating": 1, "adapted_gating_backward": 1}
    assert first == last == {**norms, "add": 1, "rotate": 4, "gating": 2, "gating_backward": 2, **adapted}


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    rows, width = 2**31 // 4096 + 3, 4096
    states, weight = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16), draw(width, dtype=torch.bfloat16)
    cos, sin = torch.randn(2, 1, rows, 128, device="cuda", dtype=torch.bfloat16)

    def heads(tensor):
        return tensor.view(1, len(tensor), -1, 128).transpose(1, 2)

    close = dict(rtol=0.02, atol=1e-6)
    tail = states[-3:]
    torch.testing.assert_close(fused_norm(states, weight, 0.1)[-3:], own_norm(tail, weight, 0.1), **close)
    gated = functions.Gate.apply(states, states, "silu")[-3:]
    torch.testing.assert_close(gated, own_gating(tail, tail, "silu"), **close)
    expected = own_rotary(heads(tail), cos[:, -3:], sin[:, -3:])
    assert torch.equal(functions.Rotate.apply(heads(states), cos, sin, 128, states.dtype)[:, :, -3:], expected)


@pytest.mark.parametrize(("dtype", "total_dtype"), DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 5), (700, 40)])
def test_rows_are_added_to_a_vector(rows, width, dtype, total_dtype):
    terms, total = draw(rows, width, dtype=dtype), draw(width, dtype=total_dtype)
    expected = total.double() + terms.double().sum(0)
    functions.add_rows(total, terms)
    torch.testing.assert_close(total, expected.to(total_dtype), rtol=torch.finfo(total_dtype).eps, atol=1e-4)
