import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_fused.batch import Examples, PassSizes, build_sequences, build_tree, lay_out, schedule
from trl_fused.batch.tree import tree_size

# Few distinct ids, so that sequences often begin alike, or one is another's prefix. 256 and 257 differ in one byte.
TOKENS = st.lists(st.sampled_from([1, 2, 256, 257]), max_size=7)
SEQUENCES = st.lists(TOKENS, min_size=1, max_size=8)
PAIR = st.tuples(TOKENS, TOKENS, TOKENS).map(lambda parts: (parts[0] + parts[1], parts[0] + parts[2]))
BATCHES = st.lists(st.lists(PAIR, min_size=1, max_size=12), min_size=1, max_size=4)
SIZES = st.lists(st.integers(1, 60), max_size=3, unique=True).map(lambda sizes: tuple(sorted(sizes)))


def examples_of(rows, repeats=0):
    sequences = [sequence for side in zip(*rows, strict=True) for sequence in side]
    ids = torch.tensor([sequence + [0] * (1 + max(map(len, sequences)) - len(sequence)) for sequence in sequences])
    return Examples.of(build_sequences(ids, ids > 0, ids > 0), len(rows[0]), repeats=repeats)


def seen_by(tree, place):
    return [key for key in range(place + 1) if place < tree.ends[key]]


@given(SEQUENCES, SIZES)
def test_a_token_sees_its_own_prefix_and_nothing_else(sequences, sizes):
    tree, paths = build_tree([np.array(each, np.int64) for each in sequences], sizes)
    for sequence, path in zip(sequences, paths, strict=True):
        for position, place in enumerate(path):
            seen = seen_by(tree, place)
            assert tree.input_ids[0, seen].tolist() == sequence[: position + 1]
            assert tree.position_ids[0, seen].tolist() == list(range(position + 1))
    prefixes = {tuple(each[:stop]) for each in sequences for stop in range(1, len(each) + 1)}
    assert len(tree) == min((size for size in sizes if size >= len(prefixes)), default=max(1, len(prefixes)))
    assert (tree.counts > 0).sum() == len(prefixes) == tree_size([np.array(each, np.int64) for each in sequences])
    assert tree.counts.sum() == sum(map(len, sequences))
    assert all(seen_by(tree, filler) == [filler] for filler in range(len(prefixes), len(tree)))
    for start, stop, ancestors in tree.segments:
        assert seen_by(tree, stop - 1) == [place for each in (*ancestors, (start, stop)) for place in range(*each)]


@given(st.lists(PAIR, min_size=1, max_size=4), SIZES)
def test_every_scored_token_is_predicted_from_the_token_before_it(pairs, sizes):
    layout = lay_out(examples_of(pairs), torch.device("cpu"), True, sizes)
    ids, tree = layout.sequences.input_ids, layout.packing.tree
    for scored, source in zip(layout.sequences.scored.tolist(), layout.packing.sources.tolist(), strict=True):
        row, position = divmod(scored, ids.shape[1])
        assert tree.input_ids[0, seen_by(tree, source)].tolist() == ids[row, :position].tolist()


@given(BATCHES, st.integers(1, 80), SIZES, st.booleans(), st.booleans(), st.integers(0, 1))
def test_every_real_example_is_in_exactly_one_pass(rows, capacity, fixed, packed, whole, repeats):
    batches = [examples_of(each, repeats) for each in rows]
    passes = schedule(batches, PassSizes(capacity, packed, fixed), whole)
    real = [(number, index) for number, each in enumerate(rows) for index in range(len(each) - repeats)]
    assert sorted(pick for picks in passes for pick in picks) == real
    for picks in passes:
        examples = Examples.gather(batches, picks)
        tokens = [each.tolist() for each in examples.sequences.tokens()]
        assert tokens == [rows[number][index][side] for side in range(2) for number, index in picks]
        size = tree_size(examples.sequences.tokens()) if packed else examples.sequences.input_ids.numel()
        assert size <= capacity or len(examples.batches() if whole else picks) == 1
        if whole:
            assert [part.stop - part.start for part in examples.batches()] == [batches[n].real for n in dict(picks)]


def test_a_shared_system_prompt_counts_once_in_a_pass():
    rows = [([7] * 100 + [index, 1], [7] * 100 + [index, 2]) for index in range(10, 20)]
    assert len(schedule([examples_of(rows)], PassSizes(130))) == 1


def test_pairs_of_one_prompt_go_into_one_pass():
    rows = [([prompt] * 50 + [answer], [prompt] * 50 + [answer + 1]) for answer in (1, 3, 5) for prompt in (7, 8, 9)]
    passes = schedule([examples_of(rows)], PassSizes(110))
    assert sorted([index % 3 for _, index in picks] for picks in passes) == [[0] * 3, [1] * 3, [2] * 3]


def test_last_two_passes_take_the_least_filler_together():
    rows = [([index + 5] * length,) for index, length in enumerate((50, 30, 28, 10))]
    passes = schedule([examples_of(rows)], PassSizes(80, fixed=(30, 60, 80)))
    assert passes == [[(0, 0), (0, 3)], [(0, 1), (0, 2)]]  # and not the full pass of 80, which leaves one of 60


def test_padded_passes_group_sequences_of_like_length():
    rows = [([5] * length,) for length in (100, 3, 99, 4, 98, 5)]
    assert sorted(schedule([examples_of(rows)], PassSizes(400, packed=False))) == [
        [(0, 0), (0, 2), (0, 4)],
        [(0, 1), (0, 3), (0, 5)],
    ]
