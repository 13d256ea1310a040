from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from trees import grow, trees

from trl_fused.compat.attention_ops import DenseAttention
from trl_fused.kernels.attention import (
    attend,
    dispatch,
    function,
    has_kernel,
    long_backend_name,
    long_backends,
    mark_dynamic,
    rectangles,
    tables,
    tiles,
    visibility,
)

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
HALF = torch.bfloat16 if GPU else torch.float16  # Triton's interpreter has no bfloat16
PAIRS = grow([(0, 150), (70, 100), (10, 40)], filler=5)
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


@contextmanager
def backend(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "runs_triton", lambda device: name == "triton")
        yield


def mask_of(tree, window=None):
    mask = torch.zeros(len(tree.paths), len(tree.paths), dtype=torch.bool)
    for token, path in enumerate(tree.paths):
        mask[token, path[-window:] if window else path] = True
    return mask.to(DEVICE)


def dense(query, key, value, mask, scale, softcap=None, sinks=None):
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value), scores.logsumexp(2)


def draw(tree, shape=(4, 2, 16, 16), dtype=torch.float32, sinks=False):
    """Query, key, value, sinks and the output's gradient."""
    (heads, key_heads, size, value_size), tokens = shape, len(tree.paths)
    generator = torch.Generator().manual_seed(tokens)
    shapes = [(tokens, heads, size), (tokens, key_heads, size), (tokens, key_heads, value_size), (heads,)]
    parts = [torch.randn(s, generator=generator).to(DEVICE, dtype) for s in [*shapes, (tokens, heads, value_size)]]
    return *parts[:3], parts[3] if sinks else None, parts[4]


def results(call, inputs, dtype=None):
    *leaves, grad = (part if part is None else part.detach().to(dtype or part.dtype) for part in inputs)
    wanted = [leaf.requires_grad_() for leaf in leaves if leaf is not None]
    out, lse = call(*leaves)
    return out, lse, *torch.autograd.grad(out, wanted, grad.to(out.dtype))


def visibility_of(tree, window=None):
    return visibility(tree.ends.to(DEVICE), tree.positions.to(DEVICE), window, tree.segments)


def assert_like_float64(tree, inputs, window=None, softcap=None, call=attend):
    """Within twice eager PyTorch's error in half precision, and 1e-5 in float32."""
    scale, mask, seen = 1.3 * inputs[0].shape[2] ** -0.5, mask_of(tree, window), visibility_of(tree, window)

    def eager(query, key, value, sinks):
        return dense(query, key, value, mask, scale, softcap, sinks)

    found = results(lambda query, key, value, sinks: call(query, key, value, seen, scale, softcap, sinks), inputs)
    expected, plain = results(eager, inputs, torch.float64), results(eager, inputs)
    assert found[1].dtype == torch.float32 and not found[1].requires_grad
    for name, ours, exact, theirs in zip("out lse dq dk dv dsinks".split(), found, expected, plain, strict=False):
        # With one key to a query, some gradients are exactly zero.
        floor = 1e-5 * max(exact.norm(), exact.numel() ** 0.5)
        if name == "dsinks":  # so few numbers that eager's error can be small by chance
            floor += torch.finfo(ours.dtype).eps * exact.norm()
        assert ours.shape == exact.shape and ours.is_contiguous(), name
        assert (ours - exact).norm() <= floor + 2 * (theirs - exact).norm(), name


WINDOWS = st.sampled_from([None, None, 1, 20, 64, 130])


@settings(max_examples=25)
@given(
    tree=trees(),
    window=WINDOWS,
    softcap=st.sampled_from([None, 2.0]),
    sinks=st.booleans(),
    shape=st.sampled_from([(4, 2, 16, 16), (3, 1, 24, 8), (2, 2, 5, 12)]),
)
def test_plain_twin_matches_float64(tree, window, softcap, sinks, shape):
    with backend("torch"):
        assert_like_float64(tree, draw(tree, shape, sinks=sinks), window, softcap)


@needs_triton
@pytest.mark.parametrize(
    ("shape", "window", "softcap", "sinks"),
    [((1, 1, 16, 16), None, None, False), ((1, 1, 24, 40), 130, 2.0, True), ((1, 1, 16, 8), 20, None, True)],
)
@settings(max_examples=50 if GPU else 3)
@given(tree=trees(most=3))
def test_kernels_match_float64_on_random_trees(tree, shape, window, softcap, sinks):
    with backend("triton"):
        assert_like_float64(tree, draw(tree, shape, HALF, sinks), window, softcap)


@needs_triton
@pytest.mark.parametrize(
    ("shape", "dtype", "window", "softcap"),
    [
        ((2, 2, 64, 64), HALF, None, None),
        ((2, 1, 128, 128), HALF, 140, 5.0),
        ((1, 1, 80, 80), HALF, None, None),
        ((1, 1, 192, 128), torch.float16, None, None),
        ((1, 1, 256, 256), HALF, None, 5.0),
        ((1, 1, 20, 20), torch.float32, 140, 5.0),
        ((1, 1, 128, 128), torch.float32, None, None),
    ],
)
def test_kernels_match_float64_at_every_tile_size(shape, dtype, window, softcap):
    tree = grow([(0, 130), (70, 25)] if GPU or shape[2] == 64 else [(0, 50), (20, 20)], filler=3)
    with backend("triton"):
        assert_like_float64(tree, draw(tree, shape, dtype, sinks=True), window, softcap)


@needs_triton
@pytest.mark.parametrize("programs", [1, 4])
def test_kernels_sum_the_query_heads_of_a_key_head_however_they_are_split(programs, monkeypatch):
    monkeypatch.setattr("trl_fused.kernels.attention.triton_backend._PROGRAMS", programs)
    tree = grow([(0, 70), (30, 20)])
    with backend("triton"):
        assert_like_float64(tree, draw(tree, (4, 1, 16, 16), HALF))


@pytest.mark.parametrize("name", ["torch", pytest.param("triton", marks=needs_triton)])
def test_inputs_need_not_be_contiguous(name):
    tree = grow([(0, 70), (30, 20)])
    query, key, value, sinks, grad = draw(tree, dtype=HALF, sinks=True)
    query, grad = (part.transpose(0, 1).contiguous().transpose(0, 1) for part in (query, grad))
    key, value = torch.cat([key, value], 1).chunk(2, 1)
    with backend(name):
        assert_like_float64(tree, (query, key, value, sinks.repeat_interleave(2)[::2], grad))


@contextmanager
def short_rectangles():
    with pytest.MonkeyPatch.context() as patch:
        for name, size in dict(SHORTEST=64, GRANULE=64, LARGEST=128).items():
            patch.setattr(rectangles, name, size)
        patch.setattr(tables, "_SORTED_AT_ONCE", 50)
        yield


@settings(max_examples=40)
@given(tree=trees(longest=260), window=WINDOWS)
def test_tables_and_rectangles_hold_every_visible_pair_once(tree, window):
    with short_rectangles():
        seen = visibility_of(tree, window)
    mask, blocks = mask_of(tree, window).cpu(), -(-len(tree.paths) // 64)
    mask = torch.nn.functional.pad(mask, (0, -len(mask) % 64) * 2).int()
    dense_part = torch.zeros_like(mask)
    for top, bottom, left, right in seen.rectangles.view(-1, 4).tolist() if seen.long else []:
        ones = torch.ones(bottom - top, right - left, dtype=torch.int32)
        dense_part[top:bottom, left:right] += ones.tril() if top == left else ones
    sides = zip(seen.order.view(2, blocks, -1).tolist(), seen.bounds.view(2, blocks, 4).tolist(), strict=True)
    for transposed, (order, bounds) in enumerate(sides):
        expected = mask.t() if transposed else mask
        for remainder in (False, True):
            counts = (dense_part.t() if transposed else dense_part) * remainder
            for own, (listed, (skipped, whole, partial, last)) in enumerate(zip(order, bounds, strict=True)):
                for place in range(skipped, partial) if remainder else range(last):
                    block = slice(own * 64, own * 64 + 64), slice(listed[place] * 64, listed[place] * 64 + 64)
                    counts[block] += 1 if place < whole else expected[block]
            assert torch.equal(counts, expected)


def test_tables_leave_out_hidden_blocks_and_mask_only_the_diagonal():
    tree = grow([(0, 256), (128, 128)])
    assert visibility_of(tree).bounds.view(2, 6, 4)[0, :, 1:3].tolist() == [[n, n + 1] for n in (0, 1, 2, 3, 2, 3)]
    assert visibility_of(tree, window=64).bounds.view(2, 6, 4)[0, :4, 3].tolist() == [1, 2, 2, 2]


def test_pairs_of_nearly_one_length_share_a_few_shapes():
    shapes = set()
    for step in range(200):
        prompt, chosen, rejected = 4000 + step, 16384 - 3 * step, 12200 + step
        segments = [(0, prompt, []), (prompt, chosen, [(0, prompt)]), (chosen, chosen + rejected, [(0, prompt)])]
        cut = rectangles.cut_rectangles(segments)
        assert len(cut) == 3
        shapes |= {(part.query_stop - part.query_start, part.key_stop - part.key_start) for part in cut}
    assert len(shapes) <= 8


class PlainDense(DenseAttention):
    name = "plain"

    def __init__(self, fault=None):
        self.fault, self.calls = fault, 0

    def takes(self, *_):
        return True

    def mask(self, query, key, causal):
        ones = torch.ones(len(query), len(key), dtype=torch.bool, device=DEVICE)
        return ones.tril() if causal else ones

    def forward(self, query, key, value, causal, scale):
        if self.fault == "raises":
            raise RuntimeError("no plan")
        self.calls += 1
        out, lse = dense(query.float(), key.float(), value.float(), self.mask(query, key, causal), scale)
        return out.to(query.dtype), lse

    @torch.enable_grad()
    def backward(self, query, key, value, out, lse, grad, causal, scale):
        leaves = [part.detach().float().requires_grad_() for part in (query, key, value)]
        own, own_lse = dense(*leaves, self.mask(query, key, causal), scale)
        share = 1 if self.fault == "ignores lse" else (own_lse - lse).exp().t()[..., None]
        grads = torch.autograd.grad(share * (own - out.detach()), leaves, grad.float())
        return [part.to(query.dtype) for part in grads]


@contextmanager
def long_backend(plain):
    with pytest.MonkeyPatch.context() as patch, backend("triton"), short_rectangles():
        patch.setattr(long_backends, "_candidates", lambda device: [plain])
        patch.setattr(long_backends, "_refused", set())
        yield


@needs_triton
@pytest.mark.parametrize("sinks", [False, True])
def test_long_segments_merge_to_the_same_result(sinks):
    tree, plain = grow([(0, 70), (70, 140), (140, 130)], filler=2), PlainDense()
    with long_backend(plain):
        assert_like_float64(tree, draw(tree, (1 + sinks, 1, 16, 16), HALF, sinks))
        assert len(visibility_of(tree).rectangles) // 4 == 5
        assert plain.calls == 5 + 2  # the self-test has two
        assert long_backend_name(DEVICE) == "plain"


@needs_triton
def test_a_cap_or_a_window_keeps_long_segments_on_triton():
    tree, plain = grow([(0, 70)]), PlainDense()
    with long_backend(plain):
        for options in ({"softcap": 2.0}, {"window": 40}):
            assert_like_float64(tree, draw(tree, (1, 1, 16, 16), HALF), **options)
    assert plain.calls == 0


@needs_triton
@pytest.mark.parametrize("fault", ["raises", "ignores lse"])
def test_a_faulty_long_backend_is_refused_with_one_warning(fault):
    tree = grow([(0, 70)])
    with long_backend(PlainDense(fault)):
        with pytest.warns(UserWarning, match="plain failed its self-test") as caught:
            assert_like_float64(tree, draw(tree, (1, 1, 16, 16), HALF))
        assert sum("self-test" in str(warning.message) for warning in caught) == 1
        assert long_backend_name(DEVICE) is None


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*self-test")
def test_the_installed_long_backend_matches_float64():
    tree = grow([(0, 4200), (1100, 4300)], filler=7)
    assert visibility_of(tree).long
    assert_like_float64(tree, draw(tree, (4, 2, 128, 128), HALF, sinks=True))
    assert long_backend_name(DEVICE) is not None


@pytest.mark.parametrize("operators", [False, True])
def test_known_results_skip_the_forward_pass_and_keep_the_gradient(operators, monkeypatch):
    monkeypatch.setattr(function, "through_operators", lambda: operators)

    def twice(*arguments):
        with torch.no_grad():
            known = attend(*arguments)
        monkeypatch.delattr(dispatch, "forward")
        return attend(*arguments, known=known)

    with backend("torch"):
        assert_like_float64(PAIRS, draw(PAIRS, sinks=True), softcap=2.0, call=twice)


def test_only_inputs_and_results_are_saved():
    query, key, value, *_ = draw(PAIRS)
    saved = []
    with backend("torch"), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out, lse = attend(query.requires_grad_(), key, value, visibility_of(PAIRS), 0.25, softcap=2.0)
    assert [part.data_ptr() for part in saved] == [part.data_ptr() for part in (query, key, value, out, lse)]


def test_autocast_rounds_the_inputs_and_nothing_else():
    inputs, seen = draw(PAIRS), visibility_of(PAIRS)
    with backend("torch"):
        expected = results(lambda q, k, v, _: attend(q, k, v, seen, 0.25), inputs, torch.bfloat16)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            found = results(lambda q, k, v, _: attend(q, k, v.bfloat16(), seen, 0.25), inputs)
    assert found[0].dtype == torch.bfloat16
    assert all(torch.equal(ours.float(), theirs.float()) for ours, theirs in zip(found, expected, strict=True))


@pytest.mark.parametrize(("window", "recomputed"), [(None, True), (50, False)])
def test_one_compiled_graph_serves_every_length(window, recomputed):
    compiled = torch.compile(attend, fullgraph=True, backend="inductor" if GPU else "aot_eager")

    def call(query, key, value, seen, *others):
        mark_dynamic(seen)
        for part in (query, key, value):
            torch._dynamo.mark_dynamic(part, 0)
        if not recomputed:
            return compiled(query, key, value, seen, *others)
        assert seen.long
        out, lse = (part.detach() for part in attend(query, key, value, seen, *others))
        torch._dynamo.mark_dynamic(out, 0)
        torch._dynamo.mark_dynamic(lse, 1)
        return compiled(query, key, value, seen, *others, known=(out, lse))

    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True), short_rectangles():
        for tree in (PAIRS, grow([(0, 64)]), grow([(0, 200)])):
            assert_like_float64(tree, draw(tree, sinks=True), window, call=call)


def test_kernel_takes_half_precision_to_256_and_float32_to_128():
    def takes(size, dtype):
        return has_kernel(*[torch.zeros(1, 1, size, dtype=dtype)] * 2)

    with backend("triton"):
        assert takes(256, torch.bfloat16) and takes(100, torch.float16) and takes(128, torch.float32)
        assert not (takes(264, torch.bfloat16) or takes(256, torch.float32) or takes(16, torch.float64))
    assert not takes(64, torch.bfloat16)


@needs_triton
@pytest.mark.parametrize("size", [128, 256])
def test_the_tiles_of_smaller_gpus_match_float64(size, monkeypatch):
    tiling = tiles.choose_tiling((8, 6), 2, size, 2)
    monkeypatch.setattr("trl_fused.kernels.attention.triton_backend._tiling", lambda *_: tiling)
    tree = grow([(0, 60), (30, 10)])
    with backend("triton"):
        assert_like_float64(tree, draw(tree, (1, 1, size, size), HALF))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"key": given["key"][1:]}, "don't fit"),
        (lambda given: {"query": given["query"][:, :3]}, "don't fit"),
        (lambda given: {"visibility": visibility_of(grow([(0, 9)]))}, "9 tokens"),
        (lambda given: {"value": given["value"].half()}, "one dtype"),
        (lambda given: {"sinks": torch.zeros(2)}, "sinks must"),
        (lambda given: {"softcap": 0.0}, "positive"),
        (lambda given: {"known": (given["key"], given["key"])}, "known must"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(change, message):
    query, key, value, *_ = draw(PAIRS)
    arguments = dict(query=query, key=key, value=value, visibility=visibility_of(PAIRS), scale=1.0)
    with pytest.raises(ValueError, match=message):
        attend(**arguments | change(arguments))
