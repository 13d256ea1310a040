import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, PeftModel, PrefixTuningConfig, PromptTuningConfig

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
def test_qlora(skipped, head, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.model(hidden_size=64, intermediate_size=64, head_dim=16, vocab_size=129).save_pretrained(tmp_path / "base")

    def build(path):
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped
        )
        arguments = dict(peft_config=lora(), quantization_config=quantization)
        trainer = tiny.trainer("DPO", path, tmp_path, str(tmp_path / "base"), arguments=arguments)
        # Older releases of TRL make the adapters bf16 even in an fp32 run.
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
        return trainer

    trainer = build("fused")
    assert trainer.model.is_loaded_in_4bit and (trainer.plan.head, trainer.plan.packing) == (head, True)
    tiny.assert_same_run(tiny.outcome(trainer), tiny.outcome(build("unfused")))
    assert trainer.model.eval().generate(input_ids=IDS, min_new_tokens=2, max_new_tokens=2).shape == (1, 6)
