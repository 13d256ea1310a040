"""`Engine` against the model's own forward pass, on one sequence at a time."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from trl_fused import Engine
from trl_fused.engine import scorer

pytestmark = pytest.mark.filterwarnings("ignore:A pass that can't be split")
SETTINGS = [{}, dict(use_fused_loss=False), dict(fused_packing=False), dict(fused_activation_mib=0.05)]


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def own_gradients(model, examples, loss_fn=tiny.weighted_loss):
    twin = copy.deepcopy(model)
    twin.zero_grad()
    losses = torch.stack([loss_fn(index, tiny.own_logps(twin, each)) for index, each in enumerate(examples)])
    losses.sum().backward()
    return gradients(twin), losses.detach()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def shapes_seen(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize("kind", ["llama", "mamba", "lora", "gpt2 in evaluation mode"])
def test_scores_losses_and_gradients_are_the_models_own(kind, options):
    model, examples = tiny.model("llama" if kind == "lora" else kind.split()[0]), tiny.examples(9)
    model = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False)) if kind == "lora" else model
    engine = Engine(model.train("evaluation" not in kind), **options)
    scores = engine.score(examples)
    assert_close(scores, [[each.detach() for each in tiny.own_logps(model, example)] for example in examples])
    assert not any(each.requires_grad for example in scores for each in example)
    losses = engine.forward_backward(examples, tiny.weighted_loss)
    assert_close((gradients(model), losses), own_gradients(model, examples))
    assert engine.plan.packing == (kind != "mamba" and options in (SETTINGS[0], SETTINGS[3]))


@settings(max_examples=15)
@given(st.lists(st.lists(st.lists(st.tuples(st.integers(3, 5), st.booleans()), min_size=1, max_size=6), min_size=1)))
def test_any_sequences_with_any_masks(drawn):
    """Of three words, so that sequences are equal, or begin one another, with other masks."""
    examples = [
        [dict(input_ids=[i for i, _ in each], loss_mask=[False] + [m for _, m in each[1:]]) for each in example]
        for example in drawn
    ]
    model = tiny.model()
    losses = Engine(model).forward_backward(examples, tiny.weighted_loss)
    assert len(losses) == len(examples)
    if examples:
        assert_close((gradients(model), losses), own_gradients(model, examples))


def test_prompt_is_computed_once_and_the_budget_cuts_the_passes():
    prompt = list(range(3, 43))
    groups = [
        [dict(input_ids=[first, *prompt, n, n], loss_mask=[0] * 41 + [1, 1]) for n in range(50, 66)] for first in (3, 4)
    ]
    for budget, expected in (("auto", [(1, 2 * 73)]), (0.4, [(1, 73)] * 2)):
        shapes = shapes_seen(model := tiny.model())
        engine = Engine(model, fused_activation_mib=budget)
        engine.forward_backward(groups, tiny.weighted_loss)
        shapes.clear()
        engine.forward_backward(groups, tiny.weighted_loss)
        assert shapes == expected


def fail_beyond(model, most_tokens, differentiable):
    """With gradients, in the backward pass, once the last layer has added its own."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def hook(module, inputs, output):
        if output.shape[:2].numel() > most_tokens[0]:
            output.register_hook(fail) if differentiable else fail()

    model.model.layers[0].register_forward_hook(hook)


def test_running_out_of_memory_keeps_the_gradients_of_earlier_calls():
    model, limit, first, second = tiny.model(), [np.inf], tiny.examples(seed=1), tiny.examples(seed=2)
    expected = [own_gradients(model, each)[0] for each in (first, second)]
    fail_beyond(model, limit, differentiable=True)
    engine = Engine(model)
    engine.forward_backward(first, tiny.weighted_loss)
    limit[0] = 60
    with pytest.warns(UserWarning, match="Out of memory"):
        engine.forward_backward(second, tiny.weighted_loss)
    assert_close(gradients(model), {name: expected[0][name] + expected[1][name] for name in expected[0]})


def test_scoring_recovers_from_running_out_of_memory_and_names_what_cannot_fit():
    model, limit, examples = tiny.model(), [np.inf], tiny.examples()
    fail_beyond(model, limit, differentiable=False)
    engine = Engine(model)
    expected, limit[0] = engine.score(examples), 60
    with pytest.warns(UserWarning, match="Out of memory"):
        assert_close(engine.score(examples), expected)
    with pytest.raises(torch.OutOfMemoryError, match="Example 6 doesn't fit in memory alone"):
        engine.score([*examples, [dict(input_ids=[5] * 70, loss_mask=[0] * 69 + [1])]])


GOOD = dict(input_ids=[3, 4, 5], loss_mask=[0, 1, 1])


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ([GOOD, GOOD | dict(loss_mask=[0, 1])], "Example 2, sequence 1: input_ids has length 3"),
        ([GOOD | dict(loss_mask=[1, 1, 1])], "Example 2, sequence 0: .*first token"),
        ([GOOD | dict(input_ids=[3, 4, tiny.VOCAB])], "Example 2, sequence 0: token id 123 is outside"),
        ([GOOD | dict(input_ids=[-100, 4, 5])], "Example 2, sequence 0: token id -100"),
        ([GOOD | dict(input_ids=[3.5, 4, 5])], "Example 2, sequence 0: .*integers"),
        ([GOOD | dict(loss_mask=[0, 0.5, 1])], "Example 2, sequence 0: .*only 0 and 1"),
        ([GOOD | dict(attention_mask=[0, 1, 1])], "Example 2, sequence 0: it has .*attention_mask"),
        ([dict(input_ids=[], loss_mask=[])], "Example 2, sequence 0: .*one or more"),
        (GOOD, "Example 2 must be a list"),
        ([], "Example 2 must be a list"),
    ],
)
def test_bad_example_is_named_before_anything_runs(example, message):
    shapes = shapes_seen(model := tiny.model())
    for call in (Engine(model).score, lambda examples: Engine(model).forward_backward(examples, tiny.weighted_loss)):
        with pytest.raises(ValueError, match=message):
            call([[GOOD], [GOOD], example])
    assert not shapes


@pytest.mark.parametrize(("bad", "found"), [(torch.cat, r"shape \[\d+\]"), (lambda logps: 0.0, "a float")])
def test_loss_that_is_no_scalar_is_named_and_leaves_the_gradients_as_they_were(bad, found):
    model, examples = tiny.model(), tiny.examples()
    engine, order = Engine(model, fused_activation_mib=0.05), []
    engine.forward_backward(examples, lambda index, logps: order.append(index) or tiny.weighted_loss(index, logps))
    before = copy.deepcopy(gradients(model))
    with pytest.raises(ValueError, match=f"Example {order[-1]}: loss_fn returned {found}"):
        engine.forward_backward(
            examples, lambda i, logps: bad(logps) if i == order[-1] else tiny.weighted_loss(i, logps)
        )
    torch.testing.assert_close(gradients(model), before, rtol=0, atol=0)


def test_tensors_and_arrays_serve_as_lists_do_and_a_constant_loss_adds_nothing():
    model = tiny.model()
    examples = [[{key: kind(value) for key, value in GOOD.items()}] for kind in (list, torch.tensor, np.array)]
    scores = Engine(model).score(examples)
    assert_close(scores, [scores[0]] * 3)
    losses = Engine(model).forward_backward(examples, lambda index, logps: torch.tensor(2.0))
    assert losses.tolist() == [2] * 3 and not any(grad.any() for grad in gradients(model).values())


def test_model_is_checked_once_for_each_use_and_again_when_it_changes(monkeypatch):
    checks, check, model, examples = [], scorer.check, tiny.model(), tiny.examples()
    monkeypatch.setattr(scorer, "check", lambda *args, **kwargs: checks.append(1) or check(*args, **kwargs))
    engine = Engine(model)
    for _ in range(3):
        model.eval()
        engine.score(examples)
        model.train()
        engine.forward_backward(examples, tiny.weighted_loss)
    assert len(checks) == 2
    model.lm_head.register_forward_hook(lambda module, inputs, logits: 0.5 * logits)
    assert_close(engine.score(examples)[0], [each.detach() for each in tiny.own_logps(model, examples[0])])


def test_settings_are_read_as_the_configs_read_them():
    with pytest.raises(ValueError, match="fused_packing only applies with use_fused_loss=True"):
        Engine(tiny.model(), use_fused_loss=False, fused_packing=True)
    with pytest.raises(ValueError, match="fused_cuda_graphs=True.*no CUDA GPU"):
        Engine(tiny.model(), fused_cuda_graphs=True).plan  # noqa: B018
    assert Engine(tiny.model(), fused_activation_mib=3).plan.activation_mib == 3


def test_engine_imports_no_trl():
    code = "import sys; from trl_fused import Engine; sys.exit('trl' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_grpo_example_takes_the_steps_of_the_models_own_forward_pass():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo.py"))
    model, rewards = tiny.model(), torch.tensor([[1.0, 0, 3, 2], [0, 0, 1, 5]])
    twin, groups = copy.deepcopy(model), [example["sample"](model, prompt, 1) for prompt in ([5, 6, 7], [8, 9])]
    example["update"](Engine(model), groups, rewards, 2, torch.optim.SGD(model.parameters(), 0.05))

    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    lengths = torch.tensor([sum(each["loss_mask"]) for group in groups for each in group])
    advantages, old, optimizer = (
        advantages.flatten().repeat_interleave(lengths),
        None,
        torch.optim.SGD(twin.parameters(), 0.05),
    )
    for _ in range(2):
        logps = torch.cat([each for group in groups for each in tiny.own_logps(twin, group)])
        old = logps.detach() if old is None else old
        ratios = (logps - old).exp()
        torch.max(-ratios * advantages, -ratios.clamp(0.8, 1.2) * advantages).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert ((ratios - 1).abs() > 0.2).any(), "the clipping must bite"
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("probed", ["layers.1.self_attn", "layers.0.mlp", "model"])
def test_loss_that_takes_gradients_of_its_own_gets_them_and_disturbs_none(probed, lora):
    def run(**options):
        model, norms = tiny.model(), {}
        if lora:
            model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
        weights = [
            each for name, each in model.named_parameters(prefix="model") if probed in name and each.requires_grad
        ]

        def loss_fn(index, logps):
            loss = tiny.weighted_loss(index, logps)
            norms[index] = torch.stack([each.norm() for each in torch.autograd.grad(loss, weights, retain_graph=True)])
            return loss

        engine = Engine(model, **options)
        for _ in range(2):  # The second call finds gradients to add into.
            engine.forward_backward(tiny.examples(), loss_fn)
        return gradients(model), norms

    assert_close(run(), run(use_fused_loss=False))
