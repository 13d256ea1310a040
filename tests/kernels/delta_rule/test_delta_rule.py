import inspect
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from trees import grow, trees

from trl_fused.kernels.delta_rule import (
    build_layout,
    dispatch,
    gated_delta_rule,
    has_kernel,
    recurrence,
    self_test,
)

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
HALF = torch.bfloat16 if GPU else torch.float16  # Triton's interpreter has no bfloat16
# A fork within a chunk, a second one at the same place, one that continues a leaf, and a second root.
FORKS = grow([(0, 140), (70, 30), (70, 5), (75, 3), (0, 9)], filler=3)
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


@contextmanager
def backend(name):
    """Without the self-test, which would hide a wrong kernel behind its twin."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "fits_triton", lambda *_: name == "triton")
        yield


def draw(tree, shape=(1, 8, 2, 12), dtype=torch.float32, decay=0.03, normalize=True):
    """The five inputs and the output's gradient."""
    generator = torch.Generator().manual_seed(len(tree.paths))
    shapes = [shape[:2], shape[:2], shape[2:], shape[2:3], shape[2:3], shape[2:]]
    query, key, value, g, beta, grad = (torch.randn(len(tree.paths), *s, generator=generator) for s in shapes)
    key = key if normalize else F.normalize(key, dim=2)
    parts = [query.to(dtype), key.to(dtype), value.to(dtype), -decay * g.abs(), beta.sigmoid(), grad.to(dtype)]
    return [part.to(DEVICE) for part in parts]


def results(call, inputs):
    leaves = [part.detach().requires_grad_() for part in inputs[:5]]
    out = call(*leaves)
    return out, *torch.autograd.grad(out, leaves, inputs[5].to(out.dtype))


def assert_like_recurrence(tree, inputs, normalize=True, most_segments=None, call=gated_delta_rule):
    """Within two roundings in half precision, and 1e-5 in float32."""
    layout = build_layout(tree.segments, len(tree.paths), most_segments).to(DEVICE)
    parents = [path[-2] if len(path) > 1 else -1 for path in tree.paths]
    real = (torch.arange(len(parents), device=DEVICE) < tree.segments[-1][1])[:, None, None]
    found = results(lambda *parts: call(*parts, layout, normalize), inputs)
    expected = results(lambda *parts: recurrence(*parts, parents, normalize) * real, [x.double() for x in inputs])
    tolerance = max(1e-5, 2 * torch.finfo(inputs[0].dtype).eps)
    for name, ours, exact in zip("out dq dk dv dg dbeta".split(), found, expected, strict=True):
        assert ours.shape == exact.shape, name
        assert (ours - exact).norm() <= tolerance * exact.norm() + 1e-6, name


@settings(max_examples=15)
@given(tree=trees(), normalize=st.booleans(), decay=st.sampled_from([0.0, 0.03, 1.0]), room=st.sampled_from([None, 6]))
def test_plain_twin_matches_the_recurrence(tree, normalize, decay, room):
    with backend("torch"):
        assert_like_recurrence(tree, draw(tree, (2, 8, 4, 12), decay=decay, normalize=normalize), normalize, room)


@pytest.mark.parametrize("normalize", [False, True])
def test_every_path_gets_what_transformers_gives_it_alone(normalize):
    theirs = inspect.unwrap(
        pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5").torch_chunk_gated_delta_rule
    )
    inputs = draw(FORKS, (2, 8, 2, 12), normalize=normalize)[:5]
    out = gated_delta_rule(*inputs, build_layout(FORKS.segments, len(FORKS.paths)).to(DEVICE), normalize)
    for _, stop, _ in FORKS.segments:
        path = FORKS.paths[stop - 1]
        expected, _ = theirs(*(part[None, path] for part in inputs), use_qk_l2norm_in_kernel=normalize)
        torch.testing.assert_close(out[path], expected[0], atol=1e-5, rtol=1e-5)


@needs_triton
@settings(max_examples=50 if GPU else 3)
@given(tree=trees(most=3))
def test_kernels_match_the_recurrence_on_random_trees(tree):
    inputs = draw(tree, (1, 16, 1, 16), HALF)
    # A lone token's output is its query times its key. Were that near 0, no relative error would bound the rounding.
    inputs[0] = inputs[0] + inputs[1]
    with backend("triton"):
        assert_like_recurrence(tree, inputs, most_segments=4)


@needs_triton
@pytest.mark.parametrize(
    ("shape", "decay", "normalize"),
    [((2, 24, 4, 16), 0.03, True), ((1, 128, 1, 40), 0.0, False), ((1, 16, 1, 16), 8.0, True)]
    + [((1, 64, 2, 64), 0.03, True), ((2, 96, 2, 192), 0.03, True), ((16, 128, 16, 128), 0.03, True)] * GPU,
)
def test_kernels_match_the_recurrence_at_forks(shape, decay, normalize):
    tree = FORKS if shape[2] == 1 or GPU else grow([(0, 30), (10, 9)])
    with backend("triton"):
        assert_like_recurrence(tree, draw(tree, shape, HALF, decay, normalize), normalize)


@needs_triton
def test_kernels_stay_exact_when_keys_are_alike():
    tree = grow([(0, 100)])
    inputs = draw(tree, (1, 16, 1, 16), HALF)
    inputs[1] = inputs[1] + 2 * inputs[1][0]
    with backend("triton"):
        assert_like_recurrence(tree, inputs)


@settings(max_examples=30)
@given(tree=trees(most=6))
def test_shapes_depend_on_the_length_and_the_bound_alone(tree):
    tokens, bound = len(tree.paths), len(tree.segments)
    layout, empty = build_layout(tree.segments, tokens, bound), build_layout([], tokens, bound)
    assert [part.shape for part in layout] == [part.shape for part in empty]


def test_a_row_of_filler_gives_zeros():
    with backend("torch"):
        layout = build_layout([], len(FORKS.paths)).to(DEVICE)
        assert not any(part.any() for part in results(lambda *parts: gated_delta_rule(*parts, layout), draw(FORKS)))


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        ([(0, 11, [])], "must lie in"),
        ([(0, 5, []), (4, 8, [])], "overlap"),
        ([(0, 3, []), (5, 8, [(0, 4)])], "ancestors"),
        ([(0, 3, [(5, 6)]), (5, 8, [])], "ancestors"),
        ([(0, 1, []), (1, 2, []), (2, 3, [])], "room for 2"),
    ],
)
def test_segments_that_are_no_tree_or_too_many_are_refused(segments, message):
    with pytest.raises(ValueError, match=message):
        build_layout(segments, 10, most_segments=2)


def test_inputs_of_another_row_are_refused():
    with pytest.raises(ValueError, match="the row's 9 tokens"):
        gated_delta_rule(*draw(FORKS)[:5], build_layout([(0, 9, [])], 9))


def test_autocast_and_strides_change_nothing():
    inputs = [part.transpose(0, 1).contiguous().transpose(0, 1) for part in draw(FORKS, (2, 8, 2, 12))]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_like_recurrence(FORKS, inputs)


def test_one_compiled_graph_serves_every_length():
    compiled = torch.compile(gated_delta_rule, fullgraph=True, backend="inductor" if GPU else "aot_eager")

    def call(*arguments):
        for table in (arguments[5].runs, arguments[5].chunks, arguments[5].slots):
            torch._dynamo.maybe_mark_dynamic(table, 0)
        for part in arguments[:5]:
            torch._dynamo.mark_dynamic(part, 0)
        return compiled(*arguments)

    with torch._dynamo.config.patch(error_on_recompile=True):
        for tree in (FORKS, grow([(0, 30)])):
            assert_like_recurrence(tree, draw(tree), call=call)


@needs_triton
@pytest.mark.parametrize("faulty", [False, True])
def test_self_test_keeps_a_wrong_gradient_from_being_used(faulty, monkeypatch, recwarn):
    from trl_fused.kernels.delta_rule import triton_backend

    def backward(*arguments, right=triton_backend.backward):
        grads = right(*arguments)
        return grads._replace(log_decay=grads.log_decay * (1.05 if faulty else 1))

    monkeypatch.setattr(triton_backend, "backward", backward)
    monkeypatch.setattr(dispatch, "runs_triton", lambda device: True)
    tree = grow([(0, 20)])
    inputs = draw(tree, (1, 16, 1, 16), HALF)
    self_test.passes.cache_clear()
    try:
        assert has_kernel(*inputs[1:3], normalize=True) != faulty
        assert_like_recurrence(tree, inputs)
    finally:
        self_test.passes.cache_clear()
    assert sum("gradient of log_decay is off" in str(warning.message) for warning in recwarn) == faulty
