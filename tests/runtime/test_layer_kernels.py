"""Decoder layers with their parts replaced, against their own code. Without a GPU, Triton's interpreter runs."""

import copy
import math
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial, wraps
from importlib import import_module
from types import MethodType
from unittest import mock

import architectures
import pytest
import tiny
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

from tests.kernels.conftest import fresh_buffers_hold_nan  # noqa: F401
from trl_fused import concatenated_forward
from trl_fused.compat.patching import patched
from trl_fused.kernels.layer import mlp as fused_mlp
from trl_fused.kernels.layer import without_kernels
from trl_fused.model import layer_parts
from trl_fused.model.tokenwise import is_tokenwise
from trl_fused.runtime.layers import kernels as layer_kernels

functions = pytest.importorskip("trl_fused.kernels.layer.functions")
# The interpreter's NumPy warns of infinities that the kernels rely on or mask.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 13


def modeling(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.mark.parametrize(
    ("family", "name", "expected"),
    [
        ("llama", "LlamaRMSNorm", ("variance_epsilon", False, False)),
        ("gemma3", "Gemma3RMSNorm", ("eps", True, True)),
        ("qwen3_5", "Qwen3_5RMSNorm", ("eps", True, True)),
        ("olmo2", "Olmo2RMSNorm", ("variance_epsilon", False, True)),
        ("gpt_oss", "GptOssRMSNorm", ("variance_epsilon", False, True)),
        ("cohere", "CohereLayerNorm", None),  # subtracts the mean
        ("qwen3_next", "Qwen3NextRMSNormGated", None),  # takes a gate
    ],
)
def test_norm_is_recognised_by_what_it_computes(family, name, expected):
    assert layer_parts.norm_form(getattr(modeling(family), name)(32, eps=0.1)) == expected


@pytest.mark.parametrize(
    ("family", "angles", "expected"),
    [
        ("llama", 16, (16, False)),
        ("llama", 8, None),  # raises
        ("phi3", 8, (8, False)),
        ("qwen3_5", 4, (4, False)),
        ("gpt_oss", 8, (16, False)),
        ("olmo2", 16, (16, True)),
        ("cohere", 16, None),  # pairs neighbours
        ("glm", 8, None),
    ],
)
def test_rotary_embedding_is_recognised_by_what_it_computes(family, angles, expected):
    dtypes = (torch.bfloat16, torch.bfloat16, torch.float32, torch.float32)
    assert layer_parts.rotary_form(modeling(family).apply_rotary_pos_emb, 16, angles, dtypes) == expected


def test_mlp_with_a_clamp_that_small_values_never_reach_is_not_recognised():
    class Clamped(modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e4)) * self.up_proj(x))

    config = architectures.build("llama").config
    assert layer_parts.gate_activation(modeling_llama.LlamaMLP(config)) == "silu"
    assert layer_parts.gate_activation(Clamped(config)) is None


tiny_model = cache(architectures.build)


class Bench:
    """The first layer of a tiny model, and inputs for it."""

    def __init__(self, kind="llama", lora=None, quantized=None, dtype=torch.float32, **config):
        model = copy.deepcopy(tiny_model(kind, **config)).to(dtype)
        torch.manual_seed(0)
        self.layer = model.model.layers[0]
        if quantized:
            self.quantize(quantized)
        if lora is not None:
            self.add_adapter("default", **lora)
        self.layer.to(DEVICE)
        positions, types = torch.arange(TOKENS)[None], ["full_attention"] * (kind == "gemma3_text")
        self.angles = [
            each.to(DEVICE) for each in model.model.rotary_emb(torch.ones(1, dtype=dtype), positions, *types)
        ]
        self.inputs, self.upstream = torch.randn(2, 2, 1, TOKENS, 64).to(DEVICE, dtype)

    def quantize(self, compute_dtype):
        bnb = pytest.importorskip("bitsandbytes")
        self.layer.requires_grad_(False).is_loaded_in_4bit = True
        for name, dense in list(self.layer.named_modules()):
            if isinstance(dense, nn.Linear):
                shape = (dense.in_features, dense.out_features, dense.bias is not None)
                packed = bnb.nn.Linear4bit(*shape, compute_dtype=compute_dtype, quant_type="nf4")
                packed.load_state_dict(dense.state_dict())
                self.layer.set_submodule(name, packed.to(DEVICE).requires_grad_(False))

    def add_adapter(self, name, **settings):
        settings = dict(r=4, lora_alpha=6, target_modules=r".*_proj", init_lora_weights=False) | settings
        inject_adapter_in_model(LoraConfig(**settings), self.layer, name)

    def switch(self, **state):
        for module in self.layer.modules():
            if isinstance(module, LoraLayer):
                vars(module).update(state)

    def forward(self, fused=True, reentrant=None, autocast=None, **options):
        layer = self.layer
        ours = layer_kernels.fused_layer(layer, layer.forward, layer_parts.find_candidates(layer), **options)

        def call(states):
            with patched([(layer, "forward", ours)] * fused):
                out = layer(states, position_embeddings=self.angles, attention_mask=None)
            return out[0] if isinstance(out, tuple) else out

        if reentrant is not None:
            call = partial(checkpoint, call, use_reentrant=reentrant)
        return (torch.autocast(DEVICE, autocast) if autocast else lambda function: function)(call)

    def run(self, **options):
        """The outputs and gradients of two passes, of which the second finds a `.grad` to add to."""
        self.layer.zero_grad()
        forward, inputs = self.forward(**options), [each.clone().requires_grad_() for each in self.inputs]
        outputs = []
        for states, upstream in zip(inputs, self.upstream, strict=True):
            outputs.append(forward(states))
            outputs[-1].backward(upstream.to(outputs[-1].dtype))
        grads = {name: each.grad for name, each in self.layer.named_parameters() if each.grad is not None}
        return grads | {"output": torch.cat(outputs).detach(), "input": torch.cat([each.grad for each in inputs])}

    def check(self, expected=None, **options):
        """Against the model's own code in float32."""
        actual, expected = self.run(**options), expected or self.run(fused=False)
        assert actual.keys() == expected.keys()
        for name, truth in expected.items():
            assert (actual[name] - truth).norm() <= 2e-5 * truth.norm(), name


@pytest.fixture
def calls(monkeypatch):
    """Counts Triton's launches by kernel, and the forward passes of the fused linear layer and MLP."""
    counts = Counter()

    def count(owner, attribute, name):
        function = getattr(owner, attribute)

        def counted(*args, **kwargs):
            counts[name or args[0].fn.__name__] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, counted)

    count(functions, "launch", None)
    count(layer_kernels, "linear", "linear")
    count(fused_mlp, "_forward", "mlp")
    return counts


@pytest.fixture
def triton(monkeypatch):
    monkeypatch.setattr(layer_kernels, "runs_triton", lambda device: device.type == DEVICE)


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "olmo2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gpu_without_our_kernels_gets_the_layers_numbers_in_fewer_operations(kind, dtype, monkeypatch):
    monkeypatch.setattr(layer_kernels, "runs_triton", lambda device: False)
    monkeypatch.setattr(without_kernels, "suits", lambda device: True)
    bench, truth = Bench(kind, dtype=dtype), Bench(kind).run(fused=False)
    with (
        mock.patch.object(without_kernels, "norm", wraps=without_kernels.norm) as norms,
        mock.patch.object(without_kernels, "rotate", wraps=without_kernels.rotate) as rotations,
    ):
        ours, own = bench.run(), bench.run(fused=False)
    assert norms.call_count >= 8 and rotations.call_count == 2
    for name, each in truth.items():
        assert ours[name].dtype == own[name].dtype
        assert (ours[name] - each).norm() <= 2 * (own[name] - each).norm() + 2e-5 * each.norm(), name


def per_pass(calls, *names):
    return tuple(calls[name] / 2 for name in names)


@pytest.mark.parametrize(
    ("kind", "config", "launches"),
    [
        ("qwen2", {}, (2, 4, 1)),
        ("qwen3", {}, (4, 4, 1)),
        ("llama", dict(hidden_act="gelu"), (2, 4, 0)),
        ("gemma3_text", {}, (6, 4, 1)),
        ("olmo2", {}, (4, 4, 1)),
        ("gpt_oss", {}, (2, 4, 0)),
        ("cohere", {}, (0, 0, 1)),
        ("phi3", dict(partial_rotary_factor=0.5), (2, 4, 0)),
    ],
)
def test_layer_takes_the_kernels_that_fit_and_keeps_its_numbers(triton, calls, kind, config, launches):
    bench = Bench(kind, **config)
    bench.check(adds_to_grad=True)
    assert per_pass(calls, "norm", "rotate", "gating") == launches  # `rotate` serves both directions
    assert layer_parts.takes_every_kernel(layer_parts.find_candidates(bench.layer)) == all(launches)


@pytest.mark.parametrize(
    ("kind", "lora", "additions", "rounds"),
    [
        ("qwen2", None, 1, True),
        ("qwen3", {}, 1, True),
        ("qwen2", dict(lora_dropout=1e-9), 1, False),
        ("phi3", None, 1, True),
        ("granite", None, 1, True),
        ("gemma3_text", None, 1, True),
        ("qwen3_moe", None, 0, False),  # Its experts sum in their input's dtype.
        ("olmo2", None, 0, False),  # Its branches read the hidden states themselves.
    ],
)
def test_residual_additions_and_casts_within_the_norms_change_no_number(
    triton, calls, monkeypatch, kind, lora, additions, rounds
):
    bench, given = Bench(kind, lora=lora), set()
    bench.layer.train()
    attend = type(bench.layer.self_attn).forward

    @wraps(attend)
    def watched(module, hidden_states, **kwargs):
        given.add(hidden_states.dtype)
        return attend(module, hidden_states, **kwargs)

    monkeypatch.setattr(type(bench.layer.self_attn), "forward", watched)
    actual = bench.run(autocast=torch.float16, adds_to_grad=True)
    assert per_pass(calls, "add") == (additions,) and given == {torch.float16 if rounds else torch.float32}
    truths, own = bench.run(fused=False), bench.run(fused=False, autocast=torch.float16)
    for name, truth in truths.items():
        assert (actual[name] - truth).norm() <= 2 * (own[name] - truth).norm(), name
    monkeypatch.setattr(layer_kernels, "takes_residual", lambda *_: False)
    apart = bench.run(autocast=torch.float16, adds_to_grad=True)
    assert torch.equal(actual["output"], apart["output"]) or DEVICE == "cuda"  # which may sum in another order


def watch_in_a_subclass(layer, note):
    class Watching(type(layer)):
        def forward(self, hidden_states, **kwargs):
            note(self, [hidden_states])
            return super().forward(hidden_states, **kwargs)

    layer.__class__ = Watching
    return nullcontext()


@pytest.mark.parametrize(
    "watch",
    [
        lambda layer, note: layer.post_attention_layernorm.register_forward_pre_hook(note),
        lambda layer, note: layer.mlp.register_forward_pre_hook(note),
        lambda layer, note: layer.self_attn.k_proj.register_forward_pre_hook(note),
        lambda layer, note: nn.modules.module.register_module_forward_pre_hook(
            lambda module, inputs: note(module, inputs) if module is layer.input_layernorm else None
        ),
        watch_in_a_subclass,
    ],
)
def test_users_code_within_a_layer_sees_the_tensors_that_it_would_without_us(triton, watch):
    bench, seen = Bench(), []
    with watch(bench.layer, lambda module, inputs: seen.append(inputs[0])):
        for fused in (True, False):
            bench.forward(fused=fused, autocast=torch.float16)(bench.inputs[0])
    ours, own = seen
    assert type(ours) is torch.Tensor and ours.dtype == torch.float32
    torch.testing.assert_close(ours, own, rtol=0, atol=1e-2)


TRAINING = {
    "full": dict(kind="llama", attention_bias=True, mlp_bias=True),
    "lora": dict(kind="qwen2", lora={}),
    "lora with biases": dict(kind="llama", attention_bias=True, mlp_bias=True, lora=dict(bias="all")),
    "lora on some": dict(lora=dict(target_modules=["q_proj", "up_proj"])),
    "qlora": dict(kind="qwen2", lora={}, quantized=torch.float32),
}


@pytest.mark.parametrize("training", TRAINING)
def test_adding_in_place_tiles_and_recomputation_keep_the_numbers(calls, training):
    bench = Bench(**TRAINING[training])
    expected = bench.run(fused=False)
    for adds_to_grad in (False, True):
        for reentrant, lean, tile_tokens in [
            (None, False, 7),
            (None, True, None),
            (False, True, 7),
            (True, True, None),
        ]:
            calls.clear()
            bench.check(expected, adds_to_grad=adds_to_grad, reentrant=reentrant, lean=lean, tile_tokens=tile_tokens)
            assert calls["mlp"] and bool(calls["linear"]) == (training != "full" or adds_to_grad)


@pytest.mark.parametrize("training", TRAINING)
def test_every_gradient_that_exists_is_added_to_in_place(triton, training):
    bench = Bench(**TRAINING[training])
    bench.run()
    trained = [each for each in bench.layer.parameters() if each.requires_grad]
    before = [each.grad.clone() for each in trained]
    handed = tiny.handed_to_autograd(bench.forward(adds_to_grad=True)(bench.inputs[0]).sum(), trained)
    assert not any(handed) and not any(map(torch.equal, before, (each.grad for each in trained)))


def test_hook_on_a_gradient_fires_despite_adding_in_place():
    bench, seen = Bench(), []
    bench.layer.mlp.up_proj.weight.register_hook(seen.append)
    bench.run(adds_to_grad=True)
    assert len(seen) == 2 and all(each is not None for each in seen)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("training", ["full", "lora", "qlora"])
@pytest.mark.parametrize("mode", ["autocast", "half weights", "both"])
def test_half_precision_is_as_close_to_float32_as_the_models_own(calls, mode, training, half):
    autocast, dtype = None if mode == "half weights" else half, torch.float32 if mode == "autocast" else half
    bench = Bench(**TRAINING[training] | ({"quantized": half} if training == "qlora" else {}), dtype=dtype)
    for name, parameter in bench.layer.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.float()  # as PEFT keeps them
    wide = copy.deepcopy(bench)
    wide.layer.float()
    wide.inputs, wide.angles = bench.inputs.float(), [each.float() for each in bench.angles]
    for module in wide.layer.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    truths, own = wide.run(fused=False), bench.run(fused=False, autocast=autocast)
    for options in ({}, dict(adds_to_grad=True), dict(adds_to_grad=True, reentrant=False, lean=True, tile_tokens=5)):
        calls.clear()
        actual = bench.run(autocast=autocast, **options)
        assert calls["mlp"] and (calls["linear"] or not options)
        for name, truth in truths.items():
            assert actual[name].dtype == own[name].dtype
            assert (actual[name] - truth).norm() <= 2 * (own[name] - truth).norm(), name


@pytest.mark.parametrize("tile_tokens", [None, 5])
@pytest.mark.parametrize("quantized", [None, torch.bfloat16])
def test_fresh_policy_ties_with_its_reference(quantized, tile_tokens):
    bench = Bench("qwen2", lora=dict(init_lora_weights=True), quantized=quantized)
    forward = partial(bench.forward, autocast=torch.bfloat16, tile_tokens=tile_tokens)
    policies = [forward(lean=lean, adds_to_grad=True)(bench.inputs[0]) for lean in (False, True)]
    bench.switch(_disable_adapters=True)
    with torch.no_grad():
        reference = forward()(bench.inputs[0])
    assert all(torch.equal(policy, reference) for policy in policies)


def test_adapter_switches_are_read_at_each_call(calls):
    bench = Bench(lora={})
    bench.add_adapter("frozen", r=2)
    fused, own, outputs = bench.forward(), bench.forward(fused=False), []
    for active, disabled, linears in [
        (["default"], False, 4),
        (["frozen"], False, 4),
        (["default"], True, 4),
        (["default", "frozen"], False, 0),
    ]:
        bench.switch(_active_adapter=active, _disable_adapters=disabled)
        calls.clear()
        outputs.append(fused(bench.inputs[0]))
        torch.testing.assert_close(outputs[-1], own(bench.inputs[0]))
        assert calls["linear"] == linears
    assert len({round(each.sum().item(), 2) for each in outputs}) == 4


@pytest.mark.parametrize(("lean", "passes"), [(False, 2), (True, 1)])
def test_recomputed_lean_layer_skips_the_mlps_forward_pass(calls, lean, passes):
    Bench(lora={}).check(reentrant=False, lean=lean)
    assert per_pass(calls, "mlp", "linear") == (passes, 8)


def test_recomputed_lean_mlp_is_filled_where_a_norm_follows_it(calls):
    Bench("gemma3_text").check(reentrant=False, lean=True)
    assert per_pass(calls, "mlp") == (2,)


def doubled(module, inputs, output):
    return 2 * output


class Doubling(nn.Linear):
    def forward(self, states):
        return 2 * super().forward(states)


class DoublingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        return 2 * function(args[0], args[1].as_subclass(torch.Tensor), *args[2:])


def subclass_weight(module):
    module.weight = nn.Parameter(module.weight.data.as_subclass(DoublingTensor), requires_grad=False)


def give_forward(module):
    module.forward = lambda states: 2 * type(module).forward(module, states)


def parametrize(module):
    nn.utils.parametrize.register_parametrization(module, "weight", nn.Tanh())


CHANGES = {
    "hook": lambda layer: layer.register_forward_hook(doubled),
    "hook on the base": lambda layer: layer.base_layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "hook on A": lambda layer: layer.lora_A.default.register_forward_hook(doubled),
    "hook on B": lambda layer: layer.lora_B.default.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
    "hook on dropout": lambda layer: layer.lora_dropout.default.register_forward_hook(doubled),
    "forward": give_forward,
    "forward of the base": lambda layer: give_forward(layer.base_layer),
    "subclass": lambda layer: setattr(layer.base_layer, "__class__", Doubling),
    "tensor subclass": lambda layer: subclass_weight(layer.base_layer),
    "parametrized": lambda layer: parametrize(layer.lora_B.default),
    "merged": lambda layer: layer.merge(),
    "dropout": lambda layer: layer.lora_dropout.update({"default": nn.Dropout(1.0)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_code_around_a_linear_layer_still_runs(triton, calls, change):
    bench = Bench(lora={})
    for projection in (bench.layer.self_attn.v_proj, bench.layer.mlp.up_proj):
        CHANGES[change](projection)
    bench.check(adds_to_grad=True, tile_tokens=7)
    assert calls["gating"] and not calls["mlp"]


@pytest.mark.parametrize(
    ("lora", "fused"),
    [(dict(use_rslora=True), True), (dict(use_dora=True), False), (dict(lora_bias=True), False)],
)
def test_only_plain_lora_is_fused(calls, lora, fused):
    bench = Bench(lora=lora, attention_bias=True, mlp_bias=True)
    bench.check()
    assert bool(calls["linear"]) == bool(calls["mlp"]) == fused
    assert layer_parts.takes_every_kernel(layer_parts.find_candidates(bench.layer)) == fused


def test_dropout_is_fused_in_evaluation(calls):
    bench = Bench(lora=dict(lora_dropout=0.5))
    bench.layer.eval()
    bench.check()
    assert per_pass(calls, "mlp", "linear") == (1, 4)


def test_quantized_layer_that_computes_in_another_precision_keeps_its_code(calls):
    Bench(lora={}, quantized=torch.bfloat16).forward()(torch.ones(1, TOKENS, 64, device=DEVICE))
    assert not calls["linear"] and not calls["mlp"]


@pytest.mark.parametrize("own_unit", [False, True])
def test_fsdp2_layer_is_fused_but_for_units_within_it(triton, calls, tmp_path, own_unit):
    bench = Bench(lora={})
    expected = bench.run(fused=False)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for unit in [bench.layer.mlp.up_proj.lora_A.default] * own_unit + [bench.layer]:
            fully_shard(unit, mesh=init_device_mesh(DEVICE, (1,)), reshard_after_forward=True)
        assert layer_parts.takes_every_kernel(layer_parts.find_candidates(bench.layer)) != own_unit
        actual = bench.run(lean=True)
        actual = {name: each.full_tensor() if "lora_" in name else each for name, each in actual.items()}
    finally:
        torch.distributed.destroy_process_group()
    assert all((actual[name] - truth).norm() <= 2e-5 * truth.norm() for name, truth in expected.items())
    assert per_pass(calls, "mlp") == (not own_unit,)


def saved_elements(bench, **options):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        bench.forward(**options)(bench.inputs[0].clone().requires_grad_())
    return sizes


@pytest.mark.parametrize(("kind", "config"), [("phi3", {}), ("cohere", dict(hidden_act="relu"))])
def test_parts_without_a_kernel_run_in_checkpointed_tiles(kind, config):
    bench = Bench(kind, lora={}, **config)
    for reentrant in (None, False, True):
        bench.check(adds_to_grad=True, reentrant=reentrant, tile_tokens=5)
    wide = {TOKENS * 48, 5 * 48}
    assert wide & set(saved_elements(bench)) and not wide & set(saved_elements(bench, tile_tokens=5))
    norm, states = bench.layer.input_layernorm, bench.inputs[0].clone().requires_grad_()
    with layer_kernels.layer_kernels(layer_parts.find_candidates(bench.layer), tile_tokens=5):
        assert "Cat" in norm(states).grad_fn.name() or kind == "phi3" and DEVICE == "cuda"


def test_hook_inside_an_mlp_sees_the_whole_row():
    bench, shapes = Bench("phi3"), []
    bench.layer.mlp.down_proj.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    bench.run(tile_tokens=5)
    assert shapes == [(1, TOKENS, 64)] * 2


def test_module_that_mixes_tokens_is_not_tiled():
    class Mixing(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x + x.roll(1, -2))

    bench = Bench()
    assert is_tokenwise(bench.layer.mlp, 64)
    bench.layer.mlp.__class__ = Mixing
    bench.check(tile_tokens=5)


def test_code_that_a_user_put_in_a_layer_still_runs(triton, calls, monkeypatch):
    bench = Bench()
    bench.layer.input_layernorm.forward = lambda states: 2 * states
    bench.layer.mlp.act_fn.register_forward_hook(lambda module, inputs, output: math.e * output)
    rotary = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: rotary(*args))
    bench.check()
    assert per_pass(calls, "norm", "rotate", "gating") == (1, 0, 0)


def test_rotary_kernel_from_the_hub_still_runs(triton, calls):
    bench = Bench()
    wrappers = getattr(bench.layer.self_attn, "_kernel_funcs", None)
    if not wrappers:
        pytest.skip("needs the kernels package")
    for wrapper in wrappers.values():
        wrapper.forward = MethodType(type(wrapper).forward, wrapper)  # as `kernelize` does
    try:
        bench.check()
    finally:
        for wrapper in wrappers.values():
            del wrapper.forward  # all models share them
    assert per_pass(calls, "norm", "rotate", "gating") == (2, 0, 1)


def test_layer_and_its_python_module_are_left_as_they_were():
    bench = Bench(lora={})
    owners = [modeling_llama, *bench.layer.modules()]
    before = [dict(vars(owner)) for owner in owners]
    bench.run(adds_to_grad=True, reentrant=False, lean=True, tile_tokens=5)
    assert [vars(owner) for owner in owners] == before


def test_packed_model_takes_the_kernels_and_keeps_its_numbers(triton, calls):
    model = architectures.build("llama", num_hidden_layers=1).to(DEVICE)
    batch = {key: rows.to(DEVICE) for key, rows in architectures.make_batch().items()}

    def outcome(fused):
        result = concatenated_forward(model, batch, use_fused_loss=fused)
        return architectures.with_gradient(model, torch.cat([result["chosen_logps"], result["rejected_logps"]]).cpu())

    (logps, gradient), (expected_logps, expected_gradient) = outcome(True), outcome(False)
    torch.testing.assert_close(logps, expected_logps, rtol=1e-5, atol=0)
    assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
    assert all(calls[name] for name in ("norm", "rotate", "gating", "mlp"))
