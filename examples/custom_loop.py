"""DPO in a plain PyTorch loop, with a fused loss module and no TRL.

python examples/custom_loop.py [MODEL] [--lora]
"""

import argparse

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_fused import FusedLinearDPOLoss, linear_logps

# (prompt, chosen, rejected)
PAIRS = [
    ("The capital of Australia is", " Canberra.", " Sydney, of course."),
    ("Seven times eight is", " fifty-six.", " fifty-four."),
]


def head_inputs(model: nn.Module, input_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The last hidden states and the head's weight. The head is read, not called, so an adapter must leave it alone."""
    # On a PEFT model, base_model is the whole language model. Its layers hold the adapters either way.
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    return model.base_model(input_ids).last_hidden_state, model.get_output_embeddings().weight


def main(name: str, lora: bool = False) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    if lora:
        policy = get_peft_model(policy, LoraConfig(r=16, target_modules="all-linear"))

    # The chosen half comes first. Padding on the right needs no mask, since attention is causal.
    rows, labels = [], []
    for side in (1, 2):
        for pair in PAIRS:
            prompt, answer = tokenizer.encode(pair[0]), tokenizer.encode(pair[side], add_special_tokens=False)
            rows.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
    input_ids = pad_sequence(rows, batch_first=True)[:, :-1].to(device)
    targets = pad_sequence(labels, batch_first=True, padding_value=-100)[:, 1:].to(device)

    # The reference is the model as it starts. One that scales or caps its logits, such as Gemma 2, needs logit_scale
    # or softcap here and in the loss.
    with torch.no_grad():
        ref_chosen, ref_rejected = linear_logps(*head_inputs(policy, input_ids), targets).sum(1).chunk(2)
    dpo = FusedLinearDPOLoss(beta=0.1)
    optimizer = torch.optim.AdamW(
        [each for each in policy.parameters() if each.requires_grad], lr=1e-4 if lora else 1e-5
    )
    for step in range(5):
        hidden, weight = head_inputs(policy, input_ids)
        output = dpo(hidden, weight, targets, ref_chosen_logps=ref_chosen, ref_rejected_logps=ref_rejected)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        margin = (output.chosen_rewards - output.rejected_rewards).mean()
        print(f"step {step}: loss {output.loss.item():.4f}, margin {margin.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", metavar="MODEL", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", action="store_true", help="Train a LoRA adapter instead of all weights.")
    main(**vars(parser.parse_args()))
