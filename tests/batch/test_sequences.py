import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_fused.batch import build_sequences, join_prompts

# Few distinct ids, so that answers often begin alike, or one is the other's prefix.
TOKENS = st.lists(st.integers(1, 3), max_size=6)
PAIRS = st.lists(st.tuples(TOKENS, TOKENS, TOKENS), min_size=1, max_size=4)
pytestmark = pytest.mark.filterwarnings("ignore:.*no completion token left")
LIMITS = st.none() | st.integers(1, 10)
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


def test_ignore_index_is_padding_and_token_types_move_with_their_tokens():
    ids, ones = torch.tensor([[-100, 5, 6, -100, 7]]), torch.ones(1, 5)
    built = build_sequences(ids, ones, ones, extras={"token_type_ids": torch.tensor([[9, 1, 2, 9, 3]])})
    assert built.input_ids.tolist() == [[5, 6, 7]] and built.targets.tolist() == [6, 7]
    assert built.extras["token_type_ids"].tolist() == [[1, 2, 3]]


def test_completions_that_truncation_leaves_unscored_are_counted_in_a_warning():
    batch = batch_of([([1] * 6, [2], [3]), ([1], [2], [3])])
    with pytest.warns(UserWarning, match="2 of 4 sequences have no completion token left at max_length=5"):
        join_prompts(batch, 5, "keep_start")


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
