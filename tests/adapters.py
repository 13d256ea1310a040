"""Compares fused and unfused training with every adapter method of the installed PEFT.

python tests/adapters.py [METHOD ...]

Each is run fresh and trained, with and without recomputation. Without arguments it writes docs/adapter-table.md.
"""

import dataclasses
import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import datasets
import peft
import tiny
import torch
import transformers
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftType

PROMPT = dict(num_virtual_tokens=3)
SETTINGS = {
    "ADALORA": dict(total_step=10, init_r=4, target_r=2),
    "ADAMSS": dict(r=8, num_subspaces=2),
    "ADAPTION_PROMPT": dict(adapter_len=3, adapter_layers=2, target_modules=None),
    "C3A": dict(block_size=8),
    "CPT": dict(cpt_token_ids=[5, 6, 7], cpt_mask=[1, 1, 1], cpt_tokens_type_mask=[1, 1, 1]),
    "FOURIERFT": dict(n_frequency=20),
    "IA3": dict(feedforward_modules=["down_proj"]),
    "LN_TUNING": dict(target_modules=["input_layernorm"]),
    "MISS": dict(r=4),
    "OFT": dict(oft_block_size=8),
    "P_TUNING": dict(encoder_hidden_size=8),
    "PSOFT": dict(r=4),
    "RANDLORA": dict(r=4),
    "ROAD": dict(group_size=8),
    "SHIRA": dict(r=2),
    "TRAINABLE_TOKENS": dict(target_modules=["embed_tokens"], token_indices=list(range(3, 60))),
    "VBLORA": dict(vector_length=16, num_vectors=8),
    "WAVEFT": dict(n_frequency=20),
}
VARIANTS = {
    "LORA with dropout": dict(lora_dropout=0.05),
    "LORA as DoRA": dict(use_dora=True),
    "LORA, activated": dict(alora_invocation_tokens=[3]),
    "LORA with a bias": dict(lora_bias=True),
    "LORA on the embeddings": dict(target_modules=["embed_tokens", "q_proj"]),
    "LOHA with rank dropout": dict(rank_dropout=0.3),
    "LOKR with rank dropout": dict(rank_dropout=0.3),
    "LOKR with module dropout": dict(module_dropout=0.02),
}
METHODS = sorted([kind.value for kind in PeftType] + list(VARIANTS))


def config_for(name):
    kind = name.split()[0].rstrip(",")
    config = PEFT_TYPE_TO_CONFIG_MAPPING[PeftType(kind)]
    fields = {field.name for field in dataclasses.fields(config)}
    usual = dict(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj"], **PROMPT)
    return config(
        **{key: usual[key] for key in usual.keys() & fields} | SETTINGS.get(kind, {}) | VARIANTS.get(name, {})
    )


def run(name, path, folder, trained, **settings):
    policy = tiny.model()
    # Activated LoRA's invocation, at a different place in each prompt.
    rows = tiny.pairs(8).map(lambda row: {"prompt": row["prompt"] + " w0 w1"})
    arguments = dict(peft_config=config_for(name))
    torch.manual_seed(0)
    trainer = tiny.trainer("DPO", path, folder, policy, rows, arguments, disable_dropout=False, max_steps=2, **settings)
    generator = torch.Generator().manual_seed(1)
    for parameter in trainer.model.parameters():
        if trained and parameter.requires_grad:
            parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    return tiny.outcome(trainer), trainer.plan


def examine(name, folder):
    """The heading and the reason under which the method belongs in the table."""
    # With this budget, every layer that may be recomputed is.
    modes = [dict(gradient_checkpointing=False), dict(gradient_checkpointing=True, fused_activation_mib=1e-3)]
    for trained in (False, True):
        try:
            expected, _ = run(name, "unfused", folder, trained, gradient_checkpointing=False)
            assert any(grad.any() for grad in expected[1][0].values()), "no gradient"
        except Exception as error:
            print(f"  {type(error).__name__}: {str(error).strip()[:150]!r}", file=sys.stderr)
            return "Not tested", "it doesn't train unfused from a plain config either"
        refused = False
        for mode in modes:
            try:
                actual, plan = run(name, "fused", folder, trained, **mode)
                # A fresh adapter's margins are 0 but for rounding, which then decides their signs.
                tiny.assert_same_run(actual, expected, skip=() if trained else ("rewards/accuracies",))
            except Exception as error:
                refused = isinstance(error, ValueError) and "gradient_checkpointing=False" in str(error)
                if not refused:
                    return "Wrong", f"{type(error).__name__}: {str(error)[:200]!r}"
    if plan.packing:
        return "Packed", ""
    reason = plan.reasons["packing"]
    reason = "not known to work token by token" if "token by token" in reason else reason
    return "Padded batch" if plan.fused_head else "Unfused", reason + "; needs `gradient_checkpointing=False`" * refused


def write_table(results):
    lines = [
        "# Adapter table",
        "",
        f"Written by `python tests/adapters.py`, with PEFT {peft.__version__}, on the CPU in fp32. "
        "[Models](models.md#peft) says how to read it.",
    ]
    headings = ("Wrong", "Packed", "Padded batch", "Unfused", "Not tested")
    (Path(__file__).parents[1] / "docs" / "adapter-table.md").write_text(
        "\n".join(lines + tiny.listed(results, headings)) + "\n"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    logging.disable()
    results = defaultdict(list)
    for name in sys.argv[1:] or METHODS:
        with tempfile.TemporaryDirectory() as folder:
            results[outcome := examine(name, Path(folder))].append(name)
        print(name, *outcome, sep=" | ", flush=True)
    if not sys.argv[1:]:
        write_table(results)
    sys.exit(any(heading == "Wrong" for heading, _ in results))
