"""The embedding and the last norm, against the model's own code."""

import architectures
import pytest
import tiny
import torch

from trl_fused.model.anatomy import Anatomy
from trl_fused.runtime.layers.outer import outer_kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = torch.tensor([[5, 3, 5, 0, 159, 5, 3, 7, 0]], device=DEVICE)


def embedding_of(kind, dtype=torch.float32, **settings):
    anatomy = Anatomy(architectures.build(kind).to(DEVICE, dtype))
    (table,) = anatomy.embeddings
    vars(table).update(settings)
    torch.manual_seed(0)
    table.weight.grad = torch.randn_like(table.weight)
    return anatomy, table, torch.randn(*IDS.shape, table.embedding_dim).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    ("settings", "in_place"),
    [
        (dict(padding_idx=None), True),
        (dict(padding_idx=0), True),
        (dict(padding_idx=-1), True),
        (dict(scale_grad_by_freq=True), False),
        (dict(max_norm=0.01), False),
        (dict(sparse=True), False),
    ],
)
def test_embedding_adds_autograds_gradient_to_its_rows(kind, dtype, settings, in_place):
    (anatomy, ours, upstream), (_, own, _) = (embedding_of(kind, dtype, **settings) for _ in range(2))
    with outer_kernels(anatomy, adds_to_grad=True):
        output = ours(IDS)
    expected = own(IDS)
    (handed,) = tiny.handed_to_autograd((output * upstream).sum(), [ours.weight])
    expected.backward(upstream)
    assert torch.equal(output, expected) and handed != in_place
    assert torch.equal(ours.weight.grad, own.weight.grad) or not in_place


def test_asking_for_the_embeddings_gradient_leaves_the_sum_alone():
    anatomy, table, upstream = embedding_of("llama", padding_idx=0)
    before = table.weight.grad.clone()
    with outer_kernels(anatomy, adds_to_grad=True):
        output = table(IDS)
    actual, expected = (torch.autograd.grad(each, table.weight, upstream)[0] for each in (output, table(IDS)))
    assert torch.equal(actual, expected) and torch.equal(table.weight.grad, before)


@pytest.mark.parametrize(("kind", "name"), [("llama", "norm"), ("gemma3_text", "norm"), ("lfm2", "embedding_norm")])
def test_last_norm_is_found(kind, name):
    model = architectures.build(kind)
    assert Anatomy(model).outer_parts.norms == [getattr(model.model, name)]
