"""The layer kernels against transformers' own code. Without a GPU they run in Triton's interpreter."""

import math
from collections import Counter
from importlib import import_module
from types import MethodType

import architectures
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

from trl_fused import concatenated_forward
from trl_fused.model import layer_parts
from trl_fused.runtime import layer_kernels

functions = pytest.importorskip("trl_fused.kernels.layer.functions")
# The interpreter's NumPy warns of infinities that the kernels rely on or mask.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = [torch.float16, torch.bfloat16] if DEVICE == "cuda" else [torch.float16]  # The interpreter has no bf16.
# Of the activations and of the weight or the angles.
DTYPES = [(torch.float32,) * 2, *((half, other) for half in HALVES for other in (half, torch.float32))]


def modeling(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


def own_norm(states, weight, eps):
    norm = modeling_llama.LlamaRMSNorm(len(weight), eps)
    return torch.func.functional_call(norm, {"weight": weight}, states)


def own_rotary(states, cos, sin):
    return modeling_llama.apply_rotary_pos_emb(states, states, cos, sin)[0]


def own_swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def assert_stands_for(kernel, own, leaves, *constants):
    """The output rounds as PyTorch's does, and the gradients are within twice PyTorch's error against float32."""

    def run(function, widen=lambda tensor: tensor):
        inputs = [widen(leaf).detach().requires_grad_() for leaf in leaves]
        out = function(*inputs, *(widen(each) if torch.is_tensor(each) else each for each in constants))
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
        return out, torch.autograd.grad(out, inputs, upstream)

    (actual, grads), (expected, own_grads), (_, truths) = run(kernel.apply), run(own), run(own, torch.Tensor.float)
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
def test_norm(rows, width, eps, dtype, weight_dtype, monkeypatch):
    monkeypatch.setattr(functions, "_NORM_PROGRAMS", 2)
    torch.manual_seed(0)
    leaves = [3 * draw(1, rows, width, dtype=dtype), draw(width, dtype=weight_dtype)]
    assert_stands_for(functions.RMSNorm, own_norm, leaves, eps)


@settings(max_examples=25)
@given(
    dtypes=st.sampled_from(DTYPES),
    heads=st.sampled_from([1, 3]),
    tokens=st.integers(1, 50),
    size=st.sampled_from([64, 80]),
    layout=st.sampled_from(["tokens first", "heads first", "part of a fused projection", "size first"]),
)
def test_rotary_embedding(dtypes, heads, tokens, size, layout):
    torch.manual_seed(0)
    states = {
        "tokens first": draw(1, tokens, heads, size, dtype=dtypes[0]).transpose(1, 2),
        "heads first": draw(1, heads, tokens, size, dtype=dtypes[0]),
        "part of a fused projection": draw(1, tokens, heads + 2, size, dtype=dtypes[0])[:, :, 2:].transpose(1, 2),
        "size first": draw(1, size, heads, tokens, dtype=dtypes[0]).permute(0, 2, 3, 1),
    }[layout]
    cos, sin = draw(2, 1, tokens, size, dtype=dtypes[1])
    assert torch.equal(*assert_stands_for(functions.Rotate, own_rotary, [states], cos, sin))


def test_rotary_embedding_takes_a_broadcast_gradient():
    states, cos, sin = draw(1, 3, 5, 8, dtype=torch.float32).requires_grad_(), *draw(2, 1, 5, 8, dtype=torch.float32)
    upstream = draw(8, dtype=torch.float32).expand_as(states)
    outputs = (function(states, cos, sin) for function in (functions.Rotate.apply, own_rotary))
    torch.testing.assert_close(*(torch.autograd.grad(out, states, upstream) for out in outputs))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("rows", "width"), [(1, 48), (37, 301)])
def test_swiglu(rows, width, dtype):
    torch.manual_seed(0)
    gate, up = 3 * draw(2, rows, width, dtype=dtype)
    gate[0, :2] = torch.tensor([-200, 200])
    assert_stands_for(functions.SwiGLU, own_swiglu, [gate, up])


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    rows, width = 2**31 // 4096 + 3, 4096
    states, weight = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16), draw(width, dtype=torch.bfloat16)
    cos, sin = torch.randn(2, 1, rows, 128, device="cuda", dtype=torch.bfloat16)

    def heads(tensor):
        return tensor.view(1, len(tensor), -1, 128).transpose(1, 2)

    close = dict(rtol=0.02, atol=1e-6)
    tail = states[-3:]
    torch.testing.assert_close(functions.RMSNorm.apply(states, weight, 0.1)[-3:], own_norm(tail, weight, 0.1), **close)
    torch.testing.assert_close(functions.SwiGLU.apply(states, states)[-3:], own_swiglu(tail, tail), **close)
    expected = own_rotary(heads(tail), cos[:, -3:], sin[:, -3:])
    assert torch.equal(functions.Rotate.apply(heads(states), cos, sin)[:, :, -3:], expected)


@pytest.mark.parametrize(
    ("family", "name", "expected"),
    [
        ("llama", "LlamaRMSNorm", True),
        ("gemma", "GemmaRMSNorm", False),  # adds 1 to its weight
        ("olmo2", "Olmo2RMSNorm", False),  # rounds after the weight
        ("cohere", "CohereLayerNorm", False),  # subtracts the mean
        ("qwen3_next", "Qwen3NextRMSNormGated", False),  # takes a gate
    ],
)
def test_only_the_usual_norm_is_recognised(family, name, expected):
    assert layer_parts.is_rms_norm(getattr(modeling(family), name)(32, eps=0.1)) == expected


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", True),
        ("phi3", True),
        ("cohere", False),  # pairs neighbours
        ("olmo2", False),  # rounds the result to the query's dtype
    ],
)
def test_only_the_usual_rotary_embedding_is_recognised(family, expected):
    dtypes = (torch.bfloat16, torch.bfloat16, torch.float32, torch.float32)
    assert layer_parts.rotates_halves(modeling(family).apply_rotary_pos_emb, 16, dtypes) == expected


def test_mlp_with_a_clamp_that_small_values_never_reach_is_not_recognised():
    class Clamped(modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e4)) * self.up_proj(x))

    config = architectures.build("llama").config
    assert layer_parts.is_swiglu(modeling_llama.LlamaMLP(config)) and not layer_parts.is_swiglu(Clamped(config))


@pytest.fixture
def compare(monkeypatch):
    """Compares a model's log-probs and gradients with its own, and returns the kernels in one layer's forward pass."""
    launches, launch = Counter(), functions._launch

    def counted(kernel, *args, **settings):
        launches[kernel.fn.__name__] += 1
        launch(kernel, *args, **settings)

    monkeypatch.setattr(functions, "_launch", counted)
    monkeypatch.setattr(layer_kernels, "runs_triton", lambda device: device.type == DEVICE)
    batch = {key: rows.to(DEVICE) for key, rows in architectures.make_batch().items()}

    def outcome(model, fused):
        result = concatenated_forward(model, batch, use_fused_loss=fused)
        return architectures.with_gradient(model, torch.cat([result["chosen_logps"], result["rejected_logps"]]).cpu())

    def run(model):
        model.to(DEVICE).gradient_checkpointing_enable()
        (logps, gradient), (expected_logps, expected_gradient) = outcome(model, True), outcome(model, False)
        torch.testing.assert_close(logps, expected_logps, rtol=1e-5, atol=0)
        assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
        launches.clear()
        with torch.no_grad():
            concatenated_forward(model, batch)
        return tuple(launches[name] / model.config.num_hidden_layers for name in ("norm", "rotate", "swiglu"))

    return run


@pytest.mark.parametrize(
    ("kind", "config", "launches"),
    [
        ("qwen2", {}, (2, 2, 1)),
        ("qwen3", {}, (4, 2, 1)),
        ("llama", dict(hidden_act="gelu"), (2, 2, 0)),
        ("gemma", {}, (0, 2, 0)),
        ("cohere", {}, (0, 0, 1)),
        ("phi3", {}, (2, 2, 0)),
        ("phi3", dict(partial_rotary_factor=0.5), (2, 0, 0)),
    ],
)
def test_model_takes_the_kernels_that_fit_and_keeps_its_numbers(compare, kind, config, launches):
    assert compare(architectures.build(kind, **config)) == launches


def test_lora_keeps_its_numbers(compare):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    assert compare(get_peft_model(architectures.build("llama", num_hidden_layers=2), config)) == (2, 2, 1)


def test_code_that_a_user_put_in_a_layer_still_runs(compare, monkeypatch):
    model = architectures.build("llama", num_hidden_layers=1)
    layer = model.model.layers[0]
    layer.input_layernorm.forward = lambda states: 2 * states
    layer.mlp.act_fn.register_forward_hook(lambda module, inputs, output: math.e * output)
    rotary = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: rotary(*args))
    assert compare(model) == (1, 0, 0)


def test_rotary_kernel_from_the_hub_still_runs(compare):
    model = architectures.build("llama", num_hidden_layers=1)
    wrappers = getattr(model.model.layers[0].self_attn, "_kernel_funcs", None)
    if not wrappers:
        pytest.skip("needs the kernels package")
    for wrapper in wrappers.values():
        wrapper.forward = MethodType(type(wrapper).forward, wrapper)  # as `kernelize` does
    assert compare(model) == (2, 0, 1)


def test_models_module_is_left_as_it_was(compare):
    before = dict(vars(modeling_llama))
    compare(architectures.build("llama", num_hidden_layers=1))
    assert vars(modeling_llama) == before
