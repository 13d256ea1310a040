"""The plan is true of the model that trains, whatever has happened to it since the trainer was built."""

import copy
import json
import re
import sys
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model

from trl_fused.compat import devices
from trl_fused.compat.patching import replaced
from trl_fused.engine import scorer


def add_adapter_on_the_head(trainer):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    trainer.model = trainer.model_wrapped = get_peft_model(trainer.model, config)


def hook_the_head(trainer):
    trainer.model.lm_head.register_forward_hook(lambda module, inputs, logits: 0.5 * logits)


def bend_the_references_logits(trainer):
    trainer.ref_model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())


def switch_dropout_on(trainer):
    trainer.model.model.layers[1].resid_dropout.p = 0.3


def replace_the_reference(trainer):
    trainer.train()
    trainer.ref_model = copy.deepcopy(trainer.model).eval()


def resize_the_vocabulary(trainer):
    torch.manual_seed(0)
    for model in (trainer.model, trainer.ref_model):
        model.resize_token_embeddings(tiny.VOCAB + 9, mean_resizing=False)


def hook_the_head_from_a_callback(trainer):
    class Late(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            hook_the_head(trainer)

    trainer.add_callback(Late())


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize(
    "change",
    [
        add_adapter_on_the_head,
        hook_the_head,
        bend_the_references_logits,
        switch_dropout_on,
        replace_the_reference,
        resize_the_vocabulary,
        hook_the_head_from_a_callback,
    ],
)
def test_change_after_the_trainer_is_built_gives_the_unfused_numbers(change, tmp_path):
    results = []
    for path in ("fused", "unfused"):
        trainer = tiny.trainer("DPO", path, tmp_path, tiny.model("phi"), arguments=dict(eval_dataset=tiny.pairs(4)))
        assert trainer.plan.packing == (path == "fused")
        change(trainer)
        before = {key: value for key, value in trainer.evaluate().items() if not key.endswith(tiny.TIMINGS)}
        logs, grads = tiny.outcome(trainer)
        results.append(([before, *logs], grads))
    tiny.assert_same_run(*results)


@pytest.mark.parametrize("adapter", [False, True])
def test_unchanged_model_is_checked_once(adapter, tmp_path, monkeypatch):
    checks, check = [], scorer.check
    monkeypatch.setattr(scorer, "check", lambda *args, **kwargs: checks.append(1) or check(*args, **kwargs))
    arguments = dict(eval_dataset=tiny.pairs(4), ref_model=None, peft_config=LoraConfig(r=4) if adapter else None)
    saving = dict(save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2)
    trainer = tiny.trainer("DPO", "fused", tmp_path, arguments=arguments, max_steps=5, bf16=True, **saving)
    trainer.train()
    trainer.evaluate()
    assert len(checks) == 1


def test_check_leaves_no_trace(tmp_path):
    class Kernels(transformers.LlamaForCausalLM):
        def train(self, mode=True):
            self.kernels_train = mode  # as a model with kernels from the Hub switches them
            return super().train(mode)

    for mode in (False, True):
        policy = get_peft_model(Kernels(tiny.model().config).train(mode), LoraConfig(r=4))
        policy.register_buffer("passes", torch.zeros(()))
        policy.base_model.model.model.register_forward_pre_hook(
            lambda *_, policy=policy: policy.passes.add_(1) and None
        )
        runs = []
        for path in ("unfused", "fused"):
            tiny.trainer("CPO", path, tmp_path, policy)
            modules = [(set(vars(each)), each.training) for each in policy.modules()]
            weights = [(id(each), each.tolist(), each.grad) for each in policy.state_dict(keep_vars=True).values()]
            runs.append((modules, weights, policy.kernels_train, torch.get_rng_state().tolist()))
        assert runs[0] == runs[1] and policy.kernels_train == mode


def test_check_compares_gradients(tmp_path):
    def leak(module, inputs, states):
        """Changes no value, and lets each token's gradient reach its neighbour."""
        return states + (states.roll(1, 1) - states.roll(1, 1).detach()).nan_to_num()

    def build(path):
        policy = tiny.model()
        policy.model.layers[0].register_forward_hook(leak)
        return tiny.trainer("ORPO", path, tmp_path, policy)

    assert "packed gradients differ" in build("fused").plan.reasons["packing"]


def test_check_runs_on_the_runs_own_rows(tmp_path):
    policy, rows = tiny.model(vocab_size=2000), tiny.pairs()
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"extra{index}" for index in range(1500)])
    rows = rows.map(lambda row: {"chosen": " extra1400" + row["chosen"]})

    def looks_at_its_place(module, inputs, states):
        return states + (inputs[0] > 1000)[..., None] * torch.arange(states.shape[1])[:, None] * states.flip(-1)

    policy.get_input_embeddings().register_forward_hook(looks_at_its_place)
    trainer = tiny.trainer("ORPO", "fused", tmp_path, policy, rows, dict(processing_class=tokenizer))
    assert not trainer.plan.packing


def test_recomputation_replays_noise_that_the_check_has_missed(tmp_path):
    def build(**settings):
        trainer = tiny.trainer("DPO", "fused", tmp_path, per_device_train_batch_size=1, max_steps=1, **settings)

        def noise(module, inputs, output):
            return torch.nn.functional.dropout(output, 0.5) if tiny.in_a_step(trainer) else None

        trainer.model.model.layers[0].self_attn.q_proj.register_forward_hook(noise)
        return trainer

    trainer = build(fused_activation_mib=0.02)
    with pytest.warns(UserWarning, match="more than the activation budget"):
        actual = tiny.outcome(trainer)
    assert trainer.plan.packing
    tiny.assert_same_run(actual, tiny.outcome(build(gradient_checkpointing=False)))


def test_random_state_covers_any_devices_generator(monkeypatch):
    generator, device = torch.Generator(), torch.device("mps")
    module = SimpleNamespace(get_rng_state=lambda device: generator.get_state())
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    before = devices.random_state(device)
    assert not devices.drew_numbers(device, before)
    torch.rand(1, generator=generator)
    assert devices.drew_numbers(device, before)


@pytest.mark.parametrize("method", tiny.METHODS)
def test_data_parallel_is_refused_by_name(method, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match="DataParallel"):
        tiny.trainer(method, "fused", tmp_path)


def test_start_up_line_says_to_set_the_flag(tmp_path, caplog):
    tiny.trainer("DPO", "unfused", tmp_path)
    assert "set use_fused_loss=True" in caplog.text


def test_triton_that_cannot_launch_gives_way_to_pytorch(monkeypatch):
    def launch(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setitem(sys.modules, "trl_fused.compat.triton_trial", SimpleNamespace(launch=launch))
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.warns(UserWarning, match="Triton can't launch.*C compiler"):
        assert not devices._launches.__wrapped__(torch.device("cuda"))


def test_device_without_float64_trains(tmp_path):
    class NoDoubles(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if torch.is_tensor(result) and result.dtype == torch.float64:
                raise TypeError("this device has no float64")
            return result

    devices.widest_float.cache_clear()
    try:
        with NoDoubles():
            trainer = tiny.trainer("DPO", "fused", tmp_path)
            actual = tiny.outcome(trainer)
    finally:
        devices.widest_float.cache_clear()
    assert trainer.plan.packing
    tiny.assert_same_run(actual, tiny.run("DPO", "stock", tmp_path))


def test_patching_a_name_that_is_not_there_is_an_error():
    with pytest.raises(AttributeError, match="renamed"), replaced(json, "renamed", None):
        pass


@pytest.mark.gpu
def test_model_that_waits_on_the_cpu_for_a_bf16_evaluation_is_fused(tmp_path):
    tiny.reset_accelerate()
    trainer = tiny.trainer("DPO", "fused", tmp_path, use_cpu=False, bf16=True, bf16_full_eval=True)
    assert trainer.plan.fused_head
    trainer.train()
    tiny.reset_accelerate()
    assert trainer.plan.verified and trainer.plan.head == "triton" and trainer.plan.packing


def negate_a_weight(reference):
    reference.model.layers[0].mlp.down_proj.weight.data.neg_()


def swap_two_rows(reference):
    reference.lm_head.weight.data[[5, 6]] = reference.lm_head.weight.data[[6, 5]]


def change_a_buffer(reference):
    reference.model.rotary_emb.inv_freq.mul_(0.5)


def evaluated(trainer, *rows):
    return {key: value for key, value in trainer.evaluate(*rows).items() if not key.endswith(tiny.TIMINGS)}


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("change", [negate_a_weight, swap_two_rows, change_a_buffer])
def test_reference_that_changes_between_evaluations_is_scored_again(change, precompute, tmp_path):
    trainer = tiny.trainer("DPO", "fused", tmp_path, precompute_ref_log_probs=precompute)
    unfused, rows = tiny.trainer("DPO", "unfused", tmp_path), tiny.pairs(4, seed=3)
    before = evaluated(trainer, rows)
    for each in (trainer, unfused):
        change(each.ref_model)
    assert evaluated(trainer, rows) == pytest.approx(evaluated(unfused, rows), abs=1e-5) != before


def test_what_was_scored_while_the_reference_was_changed_does_not_serve_once_it_is_back(tmp_path):
    trainer, first, second = tiny.trainer("DPO", "fused", tmp_path), tiny.pairs(4, seed=3), tiny.pairs(4, seed=4)
    for rows in (first, second):
        trainer.evaluate(rows)
        negate_a_weight(trainer.ref_model)
    expected = evaluated(tiny.trainer("DPO", "unfused", tmp_path), second)
    assert evaluated(trainer, second) == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_adapter_that_is_merged_into_4_bit_weights_changes_the_reference(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.model(hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path / "base")
    results = []
    for path in ("fused", "unfused"):
        quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        policy = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=quantized, device_map="cpu"
        )
        torch.manual_seed(0)
        arguments = dict(
            peft_config=LoraConfig(r=4, lora_alpha=32, init_lora_weights=False), eval_dataset=tiny.pairs(4)
        )
        trainer = tiny.trainer("DPO", path, tmp_path, policy, arguments=arguments)
        before = evaluated(trainer)["eval_rewards/chosen"]
        trainer.model.merge_adapter()
        for layer in trainer.model.modules():
            getattr(layer, "merged_adapters", []).clear()
        results.append((before, evaluated(trainer)["eval_rewards/chosen"]))
    assert results[0] == pytest.approx(results[1], abs=2e-3) and abs(results[1][0] - results[1][1]) > 0.02


def cap_the_logits(trainer):
    trainer.model.config.final_logit_softcapping = 0.5


def wrap_the_models_forward(trainer):
    def sharpened(*args, own=trainer.model.forward, **kwargs):
        output = own(*args, **kwargs)
        output.logits = 2 * output.logits
        return output

    trainer.model.forward = sharpened


def switch_attention_dropout_on(trainer):
    for layer in trainer.model.model.layers:
        layer.self_attn.attention_dropout = 0.3


@pytest.mark.filterwarnings("ignore:Training goes on without packing")
@pytest.mark.parametrize(
    "change", [hook_the_head, cap_the_logits, wrap_the_models_forward, switch_attention_dropout_on]
)
@pytest.mark.parametrize("event", ["on_step_begin", "on_step_end"])
def test_change_in_the_middle_of_an_epoch_holds_from_the_next_step(change, event, tmp_path):
    def run(path, **settings):
        policy = tiny.model("gemma2", final_logit_softcapping=None)
        trainer = tiny.trainer("DPO", path, tmp_path, policy, tiny.pairs(24), gradient_accumulation_steps=2, **settings)
        callback = transformers.TrainerCallback()
        setattr(callback, event, lambda args, state, *_, **__: change(trainer) if state.global_step == 1 else None)
        trainer.add_callback(callback)
        return tiny.outcome(trainer)

    tiny.assert_same_run(run("fused", fused_packing=True), run("unfused"))


def test_forward_that_is_replaced_in_the_class_counts(tmp_path, monkeypatch):
    rows = dict(eval_dataset=tiny.pairs())
    trainers = [tiny.trainer("DPO", path, tmp_path, arguments=rows) for path in ("fused", "unfused")]
    before, kind = [evaluated(each)["eval_logps/chosen"] for each in trainers], type(trainers[0].model)

    def sharpened(*args, own=kind.forward, **kwargs):
        output = own(*args, **kwargs)
        output.logits = 2 * output.logits
        return output

    monkeypatch.setattr(kind, "forward", sharpened)
    fused, unfused = (evaluated(each) for each in trainers)
    assert abs(unfused["eval_logps/chosen"] - before[1]) > 0.1
    for name in ("eval_logps/chosen", "eval_rewards/chosen"):
        assert fused[name] == pytest.approx(unfused[name], abs=1e-4)


@pytest.mark.parametrize("name", ["other", "ref"])
def test_adapter_that_is_added_later_counts_with_the_flag_on_and_off(name, tmp_path):
    def run(path):
        trainer = tiny.trainer("DPO", path, tmp_path, arguments=dict(peft_config=LoraConfig(r=4)))
        torch.manual_seed(0)
        trainer.model.add_adapter(name, LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False))
        trainer.model.set_adapter("default" if name == "ref" else name)
        return tiny.outcome(trainer)

    unfused = run("unfused")
    tiny.assert_same_run(unfused, run("fused"))
    # The policy would tie with a reference that has the same adapters.
    assert abs(unfused[0][0]["rewards/chosen"]) > 1e-3


def test_module_that_counts_its_calls_is_not_checked_at_every_step(tmp_path, monkeypatch):
    policy = tiny.model()
    policy.model.norm.calls = 0
    policy.model.norm.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    trainer = tiny.trainer("ORPO", "fused", tmp_path, policy)
    monkeypatch.setattr(scorer, "check", lambda *args, **kwargs: pytest.fail("checked again"))
    before = policy.model.norm.calls
    trainer.train()
    assert policy.model.norm.calls == before + 3


@pytest.mark.parametrize(("name", "checks"), [("last_step", 2), ("final_logit_softcapping", 6)])
def test_setting_that_changes_at_every_step_is_checked_again_only_if_it_matters(name, checks, tmp_path):
    class Schedule(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            setattr(model.config, name, 1.0 + state.global_step)

    def run(path):
        trainer = tiny.trainer("ORPO", path, tmp_path, tiny.model("gemma2"), max_steps=5)
        trainer.add_callback(Schedule())
        return tiny.outcome(trainer)

    with (
        mock.patch.object(scorer, "check", wraps=scorer.check) as check,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        tiny.assert_same_run(run("fused"), run("unfused"))
    assert check.call_count == checks
    assert sum(f"{name} keeps changing" in str(each.message) for each in caught) == (checks == 2)


def test_callback_that_scores_the_reference_gets_it_as_it_was_just_synced(tmp_path):
    def run(path):
        syncing = dict(sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=1.0)
        trainer, seen, callback = (
            tiny.trainer("DPO", path, tmp_path, rows=tiny.pairs(4), **syncing),
            [],
            tiny.Gradients(),
        )
        batch = trainer.data_collator(list(trainer.train_dataset))
        callback.on_step_end = lambda *_, **__: seen.append(trainer.compute_ref_log_probs(trainer.ref_model, batch))
        trainer.add_callback(callback)
        trainer.train()
        return seen

    torch.testing.assert_close(run("fused"), run("unfused"), rtol=0, atol=1e-4)


def test_printed_plan_is_a_table(tmp_path):
    lines = [re.split(" {2,}", line) for line in str(tiny.trainer("DPO", "fused", tmp_path).plan).splitlines()]
    assert ["fused head", "on", "pytorch"] in lines and ["CUDA graphs", "off", "no CUDA GPU"] in lines


def test_old_plan_keeps_no_replaced_weight_alive(tmp_path):
    trainer = tiny.trainer("DPO", "fused", tmp_path, max_steps=1)
    old, planned = weakref.ref(trainer.model.model.layers[0].mlp.up_proj.weight), trainer._models
    trainer.model.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(old().detach().clone(), False)
    trainer.train()
    assert trainer._models is not planned and old() is None
