import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_fused.batch import build_sequences, join_prompts, pack
from trl_fused.batch.packing import bucket_size

# Few distinct ids, so that answers often begin alike, or one is the other's prefix.
TOKENS = st.lists(st.integers(1, 3), max_size=6)
PAIRS = st.lists(st.tuples(TOKENS, TOKENS, TOKENS), min_size=1, max_size=4)
LIMITS = st.none() | st.integers(1, 10)
MIN_BUCKETS = st.none() | st.integers(0, 5000)
MODES = st.sampled_from(["keep_start", "keep_end"])


def padded(rows, left):
    gaps = [[0] * (7 - len(row)) for row in rows]
    return torch.tensor([gap + row if left else row + gap for row, gap in zip(rows, gaps, strict=True)])


def batch_of(pairs, prompts_left=True, answers_left=False):
    prompts = padded([pair[0] for pair in pairs] * 2, prompts_left)
    answers = padded([pair[side] for side in (1, 2) for pair in pairs], answers_left)
    parts = {"prompt": prompts, "completion": answers}
    return {
        f"{name}_{key}": value
        for name, ids in parts.items()
        for key, value in (("input_ids", ids), ("attention_mask", ids > 0))
    }


@given(PAIRS, LIMITS, MODES, st.booleans(), st.booleans())
def test_each_row_is_its_own_tokens_cut_to_length(pairs, max_length, mode, prompts_left, answers_left):
    built = join_prompts(batch_of(pairs, prompts_left, answers_left), max_length, mode)
    kept = slice(max_length) if mode == "keep_start" else slice(-max_length if max_length else None, None)
    targets = []
    for index, (prompt, answer) in enumerate((pair[0], pair[side]) for side in (1, 2) for pair in pairs):
        tokens, is_answer = (prompt + answer)[kept], ([False] * len(prompt) + [True] * len(answer))[kept]
        scored = [place for place, flag in enumerate(is_answer) if flag and place > 0]
        assert built.input_ids[index, : len(tokens)].tolist() == tokens
        assert built.attention_mask[index].nonzero().flatten().tolist() == list(range(len(tokens)))
        assert built.loss_mask[index].nonzero().flatten().tolist() == scored
        assert (built.lengths[index], built.scored_lengths[index]) == (len(tokens), len(scored))
        targets += [tokens[place] for place in scored]
    assert built.targets.tolist() == built.input_ids.flatten()[built.scored].tolist() == targets
    assert built.input_ids.shape[1] == max(1, *built.lengths)


@given(PAIRS, LIMITS, MODES, st.booleans(), MIN_BUCKETS)
def test_every_scored_token_is_predicted_from_exactly_its_own_prefix(pairs, max_length, mode, coupled, min_bucket):
    built = join_prompts(batch_of(pairs), max_length, mode)
    layout = pack([built], coupled=coupled, min_bucket=min_bucket)
    row = layout.row
    for place, source in zip(built.scored.tolist(), layout.sources[0].tolist(), strict=True):
        index, position = divmod(place, built.input_ids.shape[1])
        segment = int((row.query_starts[1:] <= source).sum())
        seen = row.key_tokens[
            row.key_starts[segment] : row.key_starts[segment + 1] - row.query_starts[segment + 1] + source + 1
        ]
        assert row.input_ids[0, seen].tolist() == built.input_ids[index, :position].tolist()
        assert row.position_ids[0, seen].tolist() == list(range(position))
    tokens, shared = torch.arange(row.input_ids.shape[1]), row.shared_keys >= 0
    assert torch.equal(row.key_tokens[row.own_keys], tokens) and torch.equal(
        row.key_tokens[row.shared_keys[shared]], tokens[shared]
    )
    assert len(tokens) + shared.sum() == row.key_starts[-1] and row.counts.sum() == sum(built.lengths)


@given(st.integers(0, 40_000))
def test_filler_changes_no_shape_within_a_bucket(min_bucket):
    batches = (batch_of([([1], [2], [3])]), batch_of([([1, 2, 3], [4, 5, 6, 7], [8, 9])]))
    rows = [pack([join_prompts(batch, None, "keep_start")], min_bucket=min_bucket).row for batch in batches]
    first, second = ([item.shape for item in vars(row).values() if torch.is_tensor(item)] for row in rows)
    assert first == second and rows[0].input_ids.shape[1] == bucket_size(max(1, min_bucket))
    assert max(rows[0].key_lengths) <= rows[0].longest == 1024


def test_a_pair_shares_its_prompt():
    row = pack([join_prompts(batch_of([([1, 2, 3], [4, 5], [6])]), None, "keep_start")]).row
    assert row.input_ids.tolist() == [[1, 2, 3, 4, 5, 6]] and row.position_ids.tolist() == [[0, 1, 2, 3, 4, 3]]


def test_ignore_index_is_padding_and_token_types_move_with_their_tokens():
    ids, ones = torch.tensor([[-100, 5, 6, -100, 7]]), torch.ones(1, 5)
    built = build_sequences(ids, ones, ones, extras={"token_type_ids": torch.tensor([[9, 1, 2, 9, 3]])})
    assert built.input_ids.tolist() == [[5, 6, 7]] and built.targets.tolist() == [6, 7]
    assert built.extras["token_type_ids"].tolist() == [[1, 2, 3]]


@given(st.integers(1, 10**6))
def test_a_bucket_wastes_at_most_an_eighth(tokens):
    assert tokens <= bucket_size(tokens) <= max(tokens + 127, tokens * 9 / 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: {key: rows[:1] for key, rows in batch.items()}, "one even number"),
        (lambda batch: batch | {"prompt_attention_mask": torch.ones(2, 3)}, "shape of its input ids"),
        (lambda batch: {"input_ids": batch["prompt_input_ids"]}, "lacks prompt_input_ids"),
    ],
)
def test_malformed_batch_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        join_prompts(change(batch_of([([1], [2], [3])])), 8, "keep_start")
