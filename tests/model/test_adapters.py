import math

import adapters
import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model

IDS = torch.tensor([[5, 6, 7, 8]])


def lora(*modules, **settings):
    modules = ["q_proj", "down_proj", *modules]
    return LoraConfig(
        r=4, lora_alpha=2, target_modules=modules, init_lora_weights=False, task_type="CAUSAL_LM", **settings
    )


CASES = {
    "lora": (lora, "pytorch", True),
    "dora": (lambda: lora(use_dora=True), "pytorch", True),
    "saved head": (lambda: lora(modules_to_save=["lm_head", "embed_tokens"]), "pytorch", True),
    "lora on the head": (lambda: lora("lm_head"), "module", True),
    "dora on the head": (lambda: lora("lm_head", use_dora=True), "module", True),
    "prompt tuning": (lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "pytorch", False),
    "prefix tuning": (lambda: PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "pytorch", False),
}


@pytest.mark.parametrize("case", CASES)
def test_fused_trains_as_unfused_and_leaves_an_ordinary_model(case, tmp_path):
    config, head, packing = CASES[case]
    settings = dict(gradient_checkpointing=False) if case == "prefix tuning" else {}
    trainer = tiny.trainer(
        "DPO", "fused", tmp_path, arguments=dict(peft_config=config()), fused_workspace_mib=0.02, **settings
    )
    assert (trainer.plan.head, trainer.plan.packing) == (head, packing)
    fused = tiny.outcome(trainer)
    # TRL refuses adapters on the head.
    for path in ["unfused"] + ["stock"] * (head != "module"):
        tiny.assert_same_run(fused, tiny.run("DPO", path, tmp_path, arguments=dict(peft_config=config()), **settings))
    assert any("lm_head" in name for name in fused[1][0]) == ("head" in case)

    model = trainer.model.eval()
    logits = model(IDS).logits
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter")(IDS).logits, logits)
    if packing:
        continuation = model.generate(input_ids=IDS, max_new_tokens=4, do_sample=False)
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        torch.testing.assert_close(merged(IDS).logits, logits, atol=1e-4, rtol=0)
        assert torch.equal(merged.generate(IDS, max_new_tokens=4, do_sample=False), continuation)
    assert not any("trl_fused" in path.read_text().replace(str(tmp_path), "") for path in tmp_path.glob("*/*.json"))


@pytest.mark.parametrize(("skipped", "head"), [(None, "pytorch"), ([], "module")], ids=["plain head", "quantized head"])
def test_qlora(skipped, head, tmp_path, monkeypatch):
    modules = pytest.importorskip("bitsandbytes.nn.modules")
    # As on a CPU with AVX512-BF16, where a pass in evaluation mode would repack the weights for inference.
    monkeypatch.setattr(modules, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(modules, "_convert_weight_packed_for_cpu", lambda *args: pytest.fail("repacked"))
    tiny.model(hidden_size=64, intermediate_size=64, head_dim=16, vocab_size=129).save_pretrained(tmp_path / "base")

    def build(path):
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped
        )
        arguments = dict(peft_config=lora(), quantization_config=quantization, eval_dataset=tiny.pairs(4))
        trainer = tiny.trainer("DPO", path, tmp_path, str(tmp_path / "base"), arguments=arguments, eval_on_start=True)
        # Older releases of TRL make the adapters bf16 even in an fp32 run.
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
        return trainer

    trainer = build("fused")
    assert trainer.model.is_loaded_in_4bit and (trainer.plan.head, trainer.plan.packing) == (head, True)
    tiny.assert_same_run(tiny.outcome(trainer), tiny.outcome(build("unfused")))
    assert trainer.model.train().generate(input_ids=IDS, min_new_tokens=2, max_new_tokens=2).shape == (1, 6)


PACKED = ["LORA", "IA3", "OFT", "VERA", "LOHA"]
PADDED = ["LORA with dropout", "LORA, activated", "LOHA with rank dropout", "LOKR with rank dropout", "P_TUNING"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", PACKED + PADDED)
def test_adapter_method_gives_the_unfused_gradient_with_and_without_recomputation(method, tmp_path):
    heading, reason = adapters.examine(method, tmp_path)
    assert heading == ("Packed" if method in PACKED else "Padded batch"), reason


@pytest.mark.parametrize("path", ["unfused", "fused"])
@pytest.mark.parametrize("method", ["PREFIX_TUNING", "CARTRIDGE"])
def test_prefix_in_the_cache_is_refused_with_checkpointing_before_training(method, path, tmp_path):
    arguments = dict(peft_config=adapters.config_for(method))
    trainer = tiny.trainer("DPO", path, tmp_path, arguments=arguments, gradient_checkpointing=True)
    with pytest.raises(ValueError, match=f"{method} passes .* Set gradient_checkpointing=False"):
        trainer.train()


@pytest.mark.parametrize("use_dora", [False, True])
def test_two_active_adapters_both_train_against_the_model_as_passed(use_dora, tmp_path):
    def build(path):
        policy = get_peft_model(tiny.model(), lora(use_dora=use_dora))
        policy.add_adapter("other", lora("v_proj"))
        policy.base_model.set_adapter(["default", "other"])
        return tiny.trainer("DPO", path, tmp_path, policy, arguments=dict(ref_model=None))

    logs, grads = fused = tiny.outcome(build("fused"))
    tiny.assert_same_run(fused, tiny.outcome(build("unfused")))
    assert logs[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and abs(logs[2]["rewards/chosen"]) > 1e-4
    assert {name.split(".")[-2] for name in grads[-1]} == {"default", "other"}


@pytest.mark.parametrize(
    "settings",
    [
        dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        dict(trainable_token_indices=list(range(3, 60))),
    ],
    ids=["saved embedding", "trainable tokens"],
)
def test_tied_model_with_trained_embeddings_is_fused(settings, tmp_path):
    def build(path):
        arguments = dict(peft_config=lora(**settings))
        return tiny.trainer("DPO", path, tmp_path, tiny.model(tie_word_embeddings=True), arguments=arguments)

    trainer = build("fused")
    assert trainer.plan.packing, trainer.plan
    tiny.assert_same_run(tiny.outcome(trainer), tiny.outcome(build("unfused")))
