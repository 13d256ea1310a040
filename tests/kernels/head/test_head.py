import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trl_fused import linear_logps
from trl_fused.kernels.head import Detail, LogitTransform, backend_for, score_hidden, score_logits
from trl_fused.kernels.head.torch_backend import TorchBackend
from trl_fused.kernels.head.workspace import cut_vocabulary

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Rounding the exponentials and the result to the dtype costs about one unit of its precision in all.
GRADIENT_ERROR = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


@pytest.fixture(params=["pytorch", "triton"], scope="module")
def backend(request):
    if request.param == "pytorch":
        return TorchBackend
    return pytest.importorskip("trl_fused.kernels.head.triton_backend").TritonBackend


def skip_if_interpreted(backend, dtype):
    if backend.name == "triton" and dtype == torch.bfloat16 and DEVICE == "cpu":
        pytest.skip("Triton's interpreter has no bf16")


def problem(n, size, vocab, dtype=torch.float32, biased=False, trained=True, seed=0):
    torch.manual_seed(seed)
    hidden = torch.randn(n, size, device=DEVICE).to(dtype).requires_grad_()
    weight = (torch.randn(vocab, size, device=DEVICE) * 2 / size**0.5).to(dtype).requires_grad_(trained)
    bias = torch.randn(vocab, device=DEVICE).to(dtype).requires_grad_(trained) if biased else None
    return hidden, weight, torch.randint(vocab, (n,), device=DEVICE), bias


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm().clamp(min=1e-12)).item()


def assert_matches_float64(backend, hidden, weight, targets, bias, transform=None, workspace_mib=None):
    transform = transform or LogitTransform()
    leaves = [hidden, weight] if bias is None else [hidden, weight, bias]
    wide = [leaf.detach().double().requires_grad_(leaf.requires_grad) for leaf in leaves]
    logits = transform(torch.nn.functional.linear(*wide))
    expected = score_logits(logits, targets, Detail.COLLISION)
    actual = score_hidden(hidden, weight, targets, bias, transform, Detail.COLLISION, workspace_mib, backend)
    # Float32 holds a logit to about 1e-7 of its size.
    tolerance = 2e-5 + 1e-6 * logits.abs().max().item()
    torch.testing.assert_close(actual.map(torch.Tensor.double), expected, atol=tolerance, rtol=0)
    upstream = torch.randn_like(actual.logps)
    grads = torch.autograd.grad(actual.logps, [leaf for leaf in leaves if leaf.requires_grad], upstream)
    truths = torch.autograd.grad(expected.logps, [leaf for leaf in wide if leaf.requires_grad], upstream.double())
    for grad, truth in zip(grads, truths, strict=True):
        assert relative_error(grad, truth) < GRADIENT_ERROR[grad.dtype]


@pytest.mark.parametrize("dtype", GRADIENT_ERROR)
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("plain", [True, False])
def test_scores_and_gradients_match_float64_over_several_slabs(backend, dtype, trained, plain):
    skip_if_interpreted(backend, dtype)
    inputs = problem(131, 72, 2101 if backend is TorchBackend else 601, dtype, not plain, trained)
    assert_matches_float64(backend, *inputs, None if plain else LogitTransform(0.7, 3.0), workspace_mib=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rows_that_are_not_aligned_in_memory(backend, dtype):
    skip_if_interpreted(backend, dtype)
    assert_matches_float64(backend, *problem(141, 31, 123, dtype, biased=True))


@pytest.mark.parametrize("dtype", GRADIENT_ERROR)
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("workspace_mib", [0.01, math.inf])
def test_target_hundreds_of_nats_below_the_maximum(backend, dtype, trained, workspace_mib):
    skip_if_interpreted(backend, dtype)
    hidden, weight, targets, _ = problem(20, 16, 2101 if backend is TorchBackend else 601, dtype, trained=trained)
    with torch.no_grad():
        # The outliers lie in the first, a middle and the last slab; one row has a larger one later, and one has none.
        hidden[:, :3] = 0
        hidden[0, 0] = hidden[1, 1] = hidden[2, 2] = hidden[3, 0] = 16
        hidden[3, 2] = 24
        weight[3, 0] = weight[len(weight) // 2, 1] = weight[-2, 2] = 20
    assert linear_logps(hidden, weight, targets)[:4].max() < -250
    assert_matches_float64(backend, hidden, weight, targets, None, workspace_mib=workspace_mib)


def test_nearly_certain_target_keeps_its_small_log_prob(backend):
    hidden, weight = torch.ones(1, 1, device=DEVICE), torch.tensor([[30.0], [0.0]], device=DEVICE)
    logps = score_hidden(hidden, weight, torch.tensor([0], device=DEVICE), backend=backend).logps
    assert logps.item() == pytest.approx(-math.exp(-30), rel=1e-4, abs=0)


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 40), st.integers(1, 1100)),
    biased=st.booleans(),
    trained=st.booleans(),
    transform=st.builds(LogitTransform, st.sampled_from([1.0, 0.125, 2.0]), st.sampled_from([None, 5.0, 30.0])),
    workspace_mib=st.sampled_from([0.001, None]),
)
def test_any_shape_and_setting_matches_float64(backend, shape, biased, trained, transform, workspace_mib):
    assert_matches_float64(backend, *problem(*shape, biased=biased, trained=trained), transform, workspace_mib)


@pytest.mark.parametrize("dtype", GRADIENT_ERROR)
def test_equal_models_tie_however_the_vocabulary_is_cut(backend, dtype):
    skip_if_interpreted(backend, dtype)
    hidden, weight, targets, _ = problem(*((40, 32, 2101) if DEVICE == "cpu" else (3001, 896, 50257)), dtype)
    policy = score_hidden(hidden, weight, targets, detail=Detail.METRICS, workspace_mib=0.01, backend=backend)
    with torch.no_grad():
        reference = score_hidden(hidden, weight, targets, backend=backend)
    assert torch.equal(policy.logps, reference.logps)


def test_second_backward_pass_gives_the_same_gradients(backend):
    hidden, weight, targets, _ = problem(9, 8, 1300)
    loss = score_hidden(hidden, weight, targets, workspace_mib=0.001, backend=backend).logps.sum()
    first = torch.autograd.grad(loss, [hidden, weight], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, [hidden, weight]), first)


@pytest.mark.parametrize("dtype", GRADIENT_ERROR)
def test_gradient_added_in_place_equals_autograds_sum(backend, dtype):
    skip_if_interpreted(backend, dtype)
    hidden, weight, targets, _ = problem(40, 32, 601, dtype)
    totals = []
    for adds_to_grad in (False, True):
        weight.grad, arrivals = None, []
        with weight.register_hook(arrivals.append):
            for rows in (slice(25), slice(25, None)):
                settings = dict(workspace_mib=0.01, backend=backend, adds_to_grad=adds_to_grad)
                score_hidden(hidden[rows], weight, targets[rows], **settings).logps.sum().backward()
        assert sum(grad is not None for grad in arrivals) == (1 if adds_to_grad else 2)
        totals.append(weight.grad)
    assert relative_error(totals[1], totals[0].double()) < GRADIENT_ERROR[dtype]


def test_transposed_weight_and_trained_bias_alone(backend):
    hidden, weight, targets, bias = problem(9, 8, 300, biased=True)
    assert_matches_float64(backend, hidden.detach(), weight.detach().t().contiguous().t(), targets, bias)


def test_nan_in_the_input_is_not_hidden(backend):
    hidden, weight, targets, _ = problem(3, 8, 300)
    weight.data[299 - targets[0]] = math.nan
    assert score_hidden(hidden, weight, targets, backend=backend).logps.isnan().all()


def test_autocast_rounds_the_operands_and_keeps_the_gradients_dtype():
    hidden, weight, targets, _ = problem(33, 24, 300)
    with torch.autocast(DEVICE, torch.bfloat16):
        logps = linear_logps(hidden, weight, targets)
    rounded = [leaf.detach().bfloat16().double().requires_grad_() for leaf in (hidden, weight)]
    expected = score_logits(rounded[0] @ rounded[1].t(), targets).logps
    torch.testing.assert_close(logps.double(), expected, atol=1e-5, rtol=0)
    grads = torch.autograd.grad(logps.sum(), [hidden, weight])
    for grad, truth in zip(grads, torch.autograd.grad(expected.sum(), rounded), strict=True):
        assert grad.dtype == torch.float32 and relative_error(grad, truth) < 5e-3


@pytest.mark.parametrize("ignored", ["some", "a row", "all"])
def test_ignored_targets_have_no_log_prob_and_no_gradient(ignored):
    hidden, weight, targets, bias = problem(3 * 47, 31, 123, biased=True)
    shaped, targets = hidden.view(3, 47, 31), targets.view(3, 47)
    targets[{"some": (slice(None), slice(0, 47, 3)), "a row": 1, "all": slice(None)}[ignored]] = -100
    logps = linear_logps(shaped, weight, targets, bias=bias)
    logits = (shaped @ weight.t() + bias).transpose(1, 2)
    expected = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close(logps, expected, atol=1e-5, rtol=0)
    grads = torch.autograd.grad(logps.sum(), [hidden, weight, bias])
    torch.testing.assert_close(grads, torch.autograd.grad(expected.sum(), [hidden, weight, bias]), atol=1e-4, rtol=0)
    assert not logps[targets == -100].any() and not grads[0][targets.flatten() == -100].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([0, 7])}, "Target 7 is outside the vocabulary of 7"),
        ({"targets": torch.tensor([-1, 0])}, "Target -1 is outside"),
        ({"targets": torch.tensor([0])}, "targets must have shape"),
        ({"targets": torch.tensor([0.0, 1.0])}, "targets must be integers"),
        ({"weight": torch.ones(4, 7)}, r"weight \[V, H\]"),
        ({"weight": torch.ones(7, 4, device="meta")}, "weight is on device meta"),
        ({"weight": torch.ones(7, 4).double()}, "weight must have dtype"),
        ({"bias": torch.ones(4)}, "bias must have shape"),
        ({"softcap": 0.0}, "softcap must be a positive"),
        ({"workspace_mib": 0}, "workspace_mib must be positive"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"hidden": torch.ones(2, 4), "weight": torch.ones(7, 4), "targets": torch.tensor([0, 1])}
    with pytest.raises(ValueError, match=message):
        linear_logps(**arguments | change)


@given(vocab=st.integers(1, 300_000), workspace=st.integers(1, 2**31), column_bytes=st.integers(1, 2**17))
def test_slabs_cover_the_vocabulary_within_the_workspace(vocab, workspace, column_bytes):
    spans = cut_vocabulary(vocab, 256, column_bytes, workspace)
    assert [span.start for span in spans] == [0] + [span.stop for span in spans[:-1]] and spans[-1].stop == vocab
    assert all(span.start % 256 == 0 and 0 < len(span) <= max(256, workspace / column_bytes) for span in spans)


@pytest.mark.gpu
def test_gpu_takes_the_triton_head():
    assert backend_for(torch.device("cuda")).name == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [(8, 0), (8, 6)])
def test_tiles_of_other_architectures_give_the_same_result(capability, monkeypatch):
    from trl_fused.kernels.head import tiles, triton_backend

    monkeypatch.setattr(triton_backend, "choose_tiles", lambda _, *a, **k: tiles.choose_tiles(capability, *a, **k))
    assert_matches_float64(triton_backend.TritonBackend, *problem(700, 896, 5003, torch.bfloat16), workspace_mib=2)


@pytest.mark.gpu
def test_more_than_two_to_the_31_logits():
    hidden, weight, targets, _ = problem(16_500, 64, 131_072, torch.bfloat16)
    logps = linear_logps(hidden, weight, targets, workspace_mib=math.inf)
    grads = torch.autograd.grad(logps[-200:].sum(), [hidden, weight])
    tail, wide = hidden[-200:].detach().double().requires_grad_(), weight.detach().double().requires_grad_()
    expected = score_logits(tail @ wide.t(), targets[-200:]).logps
    truths = torch.autograd.grad(expected.sum(), [tail, wide])
    torch.testing.assert_close(logps[-200:].double(), expected, atol=1e-4, rtol=0)
    assert relative_error(grads[0][-200:], truths[0]) < 5e-3 and relative_error(grads[1], truths[1]) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("trained", [True, False])
def test_memory_stays_within_the_workspace(trained):
    hidden, weight, targets, _ = problem(4096, 64, 131_072, torch.bfloat16, trained=trained)
    for _ in range(2):  # The first round allocates cuBLAS's own workspace.
        hidden.grad = weight.grad = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        linear_logps(hidden, weight, targets, workspace_mib=64).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < (64 + 16 * trained + 4) * 2**20
