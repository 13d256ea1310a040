"""float32 weights under autocast are cast once a step, and give what casting them for each product gives."""

import warnings
from collections import Counter
from functools import partial

import emulation
import pytest
import tiny
import torch
import transformers
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode

from trl_fused import Engine
from trl_fused.engine import memory
from trl_fused.plan import sizing
from trl_fused.runtime import casts

DEVICES = [False, pytest.param(True, marks=pytest.mark.gpu)]
pytestmark = pytest.mark.filterwarnings("ignore:A pass that can't be split")


@pytest.fixture(autouse=True)
def small_passes(monkeypatch):
    monkeypatch.setattr(sizing, "_FILLS_THE_GPU", 32)
    monkeypatch.setattr(sizing, "_HIDES_THE_HOST", 32)
    tiny.reset_accelerate()
    yield
    tiny.reset_accelerate()


def has_casts(plan):
    return any("cast once a step" in note for note in plan.notes)


class Edits(transformers.TrainerCallback):
    """Through `.data`, to trained and frozen weights alike."""

    def __init__(self, trainer):
        self.models = filter(None, (trainer.model, trainer.ref_model))

    def on_step_end(self, args, state, control, **kwargs):
        for model in self.models if state.global_step == 3 else ():
            for parameter in model.parameters():
                parameter.data.mul_(1.25)


@pytest.mark.parametrize("gpu", DEVICES)
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    ("method", "kind", "lora"), [("DPO", "qwen2", False), ("KTO", "phi", False), ("DPO", "llama", True)]
)
def test_run_is_that_of_casting_for_each_product(method, kind, lora, graphs, gpu, tmp_path, monkeypatch):
    if graphs and not gpu:
        emulation.emulate_gpu(monkeypatch)

    def run():
        torch.manual_seed(0)
        adapter = dict(peft_config=LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
        settings = dict(bf16=True, use_cpu=not gpu, max_steps=5, fused_cuda_graphs=graphs)
        policy = tiny.model(kind, hidden_size=64, head_dim=16, tie_word_embeddings=kind == "qwen2")
        trainer = tiny.trainer(method, "fused", tmp_path, policy, arguments=adapter if lora else None, **settings)
        trainer.add_callback(Edits(trainer))
        return tiny.outcome(trainer), trainer.plan

    ours, plan = run()
    monkeypatch.setattr(casts, "_is_wide", lambda weight: False)
    expected, plain = run()
    assert has_casts(plan) and not has_casts(plain) and plan.cuda_graphs == graphs
    (tiny.assert_close_in_bf16 if gpu else tiny.assert_same_run)(ours, expected)


@pytest.mark.parametrize("gpu", DEVICES)
def test_untrained_policy_ties_with_its_reference(gpu, tmp_path):
    trainer = tiny.trainer(
        "DPO", "fused", tmp_path, arguments=dict(ref_model=None), bf16=True, use_cpu=not gpu, max_steps=1
    )
    assert tiny.outcome(trainer)[0][0]["rewards/margins"] == 0 and has_casts(trainer.plan)


class Reads(TorchDispatchMode):
    """How often each weight is the source of a cast."""

    def __init__(self, model):
        super().__init__()
        self.names = {
            each.data_ptr(): name for name, each in model.named_parameters() if "proj" in name or "head" in name
        }
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        sources = args[1] if name == "_foreach_copy_" else args[:1] if name == "_to_copy" else ()
        self.counts.update(self.names[each.data_ptr()] for each in sources if each.data_ptr() in self.names)
        return operation(*args, **kwargs or {})


def step(engine, examples=None):
    with torch.autocast("cpu", torch.bfloat16):
        return engine.forward_backward(examples or tiny.examples(12), tiny.weighted_loss)


def test_each_weight_is_cast_once_in_a_step_of_many_passes():
    model = tiny.model("qwen2")
    step(engine := Engine(model))
    with Reads(model) as reads:
        step(engine)
    assert engine.plan.pass_tokens < 100 and reads.counts == Counter(reads.names.values())


@pytest.mark.parametrize("lora", [False, True])
def test_reference_is_cast_again_only_after_it_has_changed(lora, tmp_path):
    adapter = dict(peft_config=LoraConfig(r=4, target_modules="all-linear")) if lora else None
    trainer = tiny.trainer("DPO", "fused", tmp_path, arguments=adapter, bf16=True, max_steps=6)
    trainer.add_callback(Edits(trainer))
    with Reads(trainer.ref_model or trainer.model) as reads:
        trainer.train()
    casts_of = {name: reads.counts[name] for name in reads.names.values()}
    assert casts_of == {name: 6 if "lora_" in name else 2 for name in casts_of}


def test_casts_take_no_memory_that_activations_need(monkeypatch):
    model = tiny.model()
    step(roomy := Engine(model))
    owed = 12 * sum(each.numel() for each in model.parameters())
    monkeypatch.setattr(memory, "_HEAD_BYTES", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda device: owed + roomy.plan.activation_mib * 2**20 / 0.9 + 1000)
    model.zero_grad()
    step(tight := Engine(model))
    assert (
        has_casts(roomy.plan) and not has_casts(tight.plan) and tight.plan.activation_mib == roomy.plan.activation_mib
    )


def test_casts_go_first_when_memory_runs_out(monkeypatch):
    models = tiny.model(), tiny.model()
    expected = step(first := Engine(models[0]))

    def refresh(self, dtype):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(casts.WeightCasts, "refresh", refresh)
    with pytest.warns(UserWarning, match="the weights cast in each pass"):
        losses = step(engine := Engine(models[1]))
    torch.testing.assert_close(losses, expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(engine)
    assert not has_casts(engine.plan) and engine.plan.activation_mib == first.plan.activation_mib


@pytest.mark.parametrize("method", tiny.METHODS)
def test_every_trainer_casts_once_by_default(method, tmp_path):
    trainer = tiny.trainer(method, "fused", tmp_path, bf16=True, max_steps=2)
    trainer.train()
    assert has_casts(trainer.plan)


def test_new_plan_lets_go_of_the_old_ones_casts(monkeypatch):
    model, made, own = tiny.model(), [], casts.WeightCasts.__init__
    monkeypatch.setattr(casts.WeightCasts, "__init__", lambda self, *given: made.append(self) or own(self, *given))
    step(engine := Engine(model))
    model.lm_head.requires_grad_(False)
    step(engine)
    assert len(made) > 1 and [each for each in made if each.are_made] == made[-1:]


@pytest.mark.parametrize("place", ["hook", "subclass", "wrapper"])
def test_users_code_that_changes_a_weight_within_a_step_takes_effect(place):
    model = tiny.model()
    up, own = model.model.layers[0].mlp.up_proj, type(model).forward

    def forward(*args, **kwargs):
        up.weight.data.zero_()
        return own(*args, **kwargs)

    if place == "hook":
        model.model.register_forward_pre_hook(lambda *_: up.weight.data.zero_() is None or None)
    elif place == "subclass":
        model.__class__ = type("Zeroing", (type(model),), {"forward": forward})
    else:
        model.forward = partial(forward, model)
    step(engine := Engine(model))
    expected = step(engine)
    up.weight.data.fill_(1)
    torch.testing.assert_close(step(engine), expected, rtol=0, atol=0)
