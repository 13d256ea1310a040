"""`score_preferences` against the model's own forward pass, and against the trainers."""

import math

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from trl_fused import score_preferences
from trl_fused.evaluation import scores

TEMPLATE = (
    "{% if tools %} w100{% endif %}{% for m in messages %} {{ 'w101' if m.role == 'user' else 'w102' }}"
    "{{ m.content }} <eos>{% endfor %}{% if add_generation_prompt %} w102{% endif %}"
)


def score(model, rows, ref_model=None, **options):
    return score_preferences(model, rows, ref_model, **dict(processing_class=tiny.tokenizer()) | options)


@torch.no_grad()
def own_logp(model, prompt, answer, kept=slice(None)):
    """Alone in its batch, from full logits."""
    prompt, answer = (tiny.tokenizer().encode(text) for text in (prompt, answer + " <eos>"))
    ids, scored = torch.tensor(prompt + answer)[kept], torch.tensor([0] * len(prompt) + [1] * len(answer))[kept]
    logps = model(input_ids=ids[None]).logits[0, :-1].double().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return (logps * scored[1:]).sum().item(), scored[1:].sum().item()


def assert_pairs_match(scored, model, prefix="", kept=slice(None)):
    for row in scored:
        for side in ("chosen", "rejected"):
            logp, tokens = own_logp(model, row["prompt"], row[side], kept)
            assert row[f"{prefix}{side}_logps"] == pytest.approx(logp, abs=1e-4) and row[f"{side}_tokens"] == tokens


@pytest.mark.parametrize(("at_once", "fused"), [(1, True), (5, True), (2048, True), (2048, False)])
def test_each_pair_gets_the_models_own_log_probs_however_many_are_scored_together(at_once, fused, monkeypatch):
    monkeypatch.setattr(scores, "_ROWS_AT_ONCE", at_once)
    model, rows = tiny.model(), tiny.pairs(21, longest=30).add_column("id", range(21))
    reference = tiny.nudged(model)
    scored = score(model, rows, reference, use_fused_loss=fused)
    assert scored.select_columns(rows.column_names).to_list() == rows.to_list()
    assert_pairs_match(scored, model)
    assert_pairs_match(scored, reference, "ref_")
    for row in scored:
        rises = [row[f"{side}_logps"] - row[f"ref_{side}_logps"] for side in ("chosen", "rejected")]
        assert row["margin"] == rises[0] - rises[1] != 0


def test_labelled_rows_get_the_models_own_log_probs():
    model = tiny.model()
    reference = tiny.nudged(model)
    for row in score(model, tiny.unpaired(11), reference):
        logp, tokens = own_logp(model, row["prompt"], row["completion"])
        assert (row["logps"], row["tokens"]) == pytest.approx((logp, tokens), abs=1e-4)
        assert row["ref_logps"] == pytest.approx(own_logp(reference, row["prompt"], row["completion"])[0], abs=1e-4)


def test_without_a_reference_the_margin_is_for_a_token():
    row = score(tiny.model(), tiny.pairs(1))[0]
    assert not any(name.startswith("ref_") for name in row)
    assert row["margin"] == row["chosen_logps"] / row["chosen_tokens"] - row["rejected_logps"] / row["rejected_tokens"]


def test_keep_end_scores_what_is_left_of_each_sequence():
    model = tiny.model()
    with pytest.warns(UserWarning, match="of 12 rows are longer than max_length=8"):
        scored = score(model, tiny.pairs(), max_length=8, truncation_mode="keep_end")
    assert_pairs_match(scored, model, kept=slice(-8, None))


def test_row_whose_prompt_fills_the_length_keeps_its_place_and_gets_no_score():
    model, rows = tiny.model(), tiny.pairs()
    with pytest.warns(UserWarning, match="Dropped"), pytest.warns(UserWarning, match="scored as cut"):
        scored = score(model, rows, max_length=7)
    full = [len(prompt.split()) >= 7 for prompt in rows["prompt"]]
    assert [margin is None for margin in scored["margin"]] == full and any(full)
    assert_pairs_match([row for row in scored if row["margin"] is not None], model, kept=slice(7))


def as_chat(row):
    turns = {name: [{"role": "user" if name == "prompt" else "assistant", "content": row[name]}] for name in row}
    return {name: turns[name] for name in row if name != "label"} | {"tools": '[{"type": "function"}]'}


def without_prompt(rows):
    joined = rows.map(lambda row: {side: row["prompt"] + row[side] for side in ("chosen", "rejected")})
    return joined.remove_columns("prompt")


@pytest.mark.filterwarnings("ignore:.*max_length")
@pytest.mark.parametrize(
    ("method", "change"),
    [("DPO", lambda rows: rows.map(as_chat)), ("KTO", lambda rows: rows.map(as_chat)), ("DPO", without_prompt)],
)
def test_means_are_those_of_the_trainers_evaluation(method, change, tmp_path):
    tokenizer, rows = tiny.tokenizer(), change(tiny.rows_for(method))
    tokenizer.chat_template = TEMPLATE
    arguments = dict(processing_class=tokenizer, eval_dataset=rows)
    trainer = tiny.trainer(method, "unfused", tmp_path, rows=rows, arguments=arguments, max_length=12)
    metrics = trainer.evaluate()
    scored = score(trainer.model, rows, trainer.ref_model, processing_class=tokenizer, max_length=12).to_pandas()
    prefix, chosen = ("chosen_", scored) if method == "DPO" else ("", scored[scored.label])
    assert chosen[f"{prefix}logps"].mean() == pytest.approx(metrics["eval_logps/chosen"], abs=1e-4)
    rise = chosen[f"{prefix}logps"] - chosen[f"ref_{prefix}logps"]
    assert 0.1 * rise.mean() == pytest.approx(metrics["eval_rewards/chosen"], abs=1e-5)


@pytest.mark.parametrize("frozen", [False, True])
def test_adapter_is_compared_with_its_base_and_left_as_it_was(frozen):
    model = get_peft_model(tiny.model(), LoraConfig(r=4, init_lora_weights=False, lora_dropout=0.5)).train()
    model.requires_grad_(False) if frozen else None
    before = [parameter.requires_grad for parameter in model.parameters()]
    scored = score(model, tiny.pairs(4))
    assert all(module.training for module in model.modules())
    assert [parameter.requires_grad for parameter in model.parameters()] == before
    assert_pairs_match(scored, model.eval())
    assert_pairs_match(scored, tiny.model(), "ref_")


def test_users_column_with_the_name_of_a_score_is_kept():
    with pytest.warns(UserWarning, match="kept as 'original_margin'"):
        scored = score(tiny.model(), tiny.pairs(2).add_column("margin", [7, 8]))
    assert scored["original_margin"][:] == [7, 8] and scored["margin"][:] != [7, 8]


def diverged():
    model = tiny.model()
    model.model.embed_tokens.weight.data[tiny.tokenizer().encode(tiny.pairs()[0]["prompt"])[0]] = math.nan
    return model


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: score(tiny.model(), tiny.pairs(), tiny.model(vocab_size=50)), "outside the model's vocabulary"),
        (lambda: score(diverged(), tiny.pairs()), "not finite, first of row 0"),
        (lambda: score(tiny.model(), tiny.pairs(), processing_class=None), "Pass its tokenizer"),
        (lambda: score(tiny.model(), tiny.pairs(1).add_column("images", [[]])), "images"),
        (lambda: score(tiny.model(), Dataset.from_dict({"text": ["w1"]})), "needs prompt, chosen and rejected"),
        (lambda: score(tiny.model(), tiny.pairs(), truncation_mode="middle"), "truncation_mode"),
        (
            lambda: score(get_peft_model(tiny.model(), LoraConfig(r=4, init_lora_weights="pissa")), tiny.pairs()),
            "pass it as ref_model",
        ),
    ],
)
def test_what_cannot_be_scored_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
