from importlib import import_module

import pytest
import tiny
import torch
from architectures import make_batch

from trl_fused import concatenated_forward
from trl_fused.models.norms import norm_kernels, usual_norms


def norm_of(family, name):
    return getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(32, eps=0.1)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_kernel_gives_the_norms_own_result_and_dtype_under_autocast(weight_dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    norm = norm_of("llama", "LlamaRMSNorm").to(device, weight_dtype)
    torch.nn.init.normal_(norm.weight)
    states = torch.randn(50, 32, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        expected = norm(states)
        with norm_kernels(usual_norms(norm)):
            assert "forward" in vars(norm)
            actual = norm(states)
    # Summing in another order may tip a rare rounding.
    assert actual.dtype == expected.dtype and (actual != expected).float().mean() < 0.01
    assert "forward" not in vars(norm)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma", "GemmaRMSNorm"),  # adds 1 to its weight
        ("olmo2", "Olmo2RMSNorm"),  # rounds after the weight
        ("cohere", "CohereLayerNorm"),  # subtracts the mean
        ("qwen3_next", "Qwen3NextRMSNormGated"),  # takes a gate
    ],
)
def test_other_norms_keep_their_own_forward(family, name):
    assert usual_norms(norm_of(family, name)) == []


def test_packed_layers_use_the_kernel_unless_a_norm_has_a_forward_of_its_own():
    model, batch = tiny.model(vocab_size=160), make_batch()
    model.model.layers[0].input_layernorm.forward = lambda states: 2 * states
    expected = concatenated_forward(model, batch, use_fused_loss=False)["chosen_logps"]
    concatenated_forward(model, batch)
    with torch.profiler.profile() as profile:
        actual = concatenated_forward(model, batch)["chosen_logps"]
    assert sum(event.name == "aten::rms_norm" for event in profile.events()) == 3
    torch.testing.assert_close(actual, expected)
