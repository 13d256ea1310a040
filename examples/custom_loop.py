"""DPO in a plain PyTorch loop, with a fused loss module and no TRL.

python examples/custom_loop.py [MODEL]
"""

import copy
import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_fused import FusedLinearDPOLoss, linear_logps

# (prompt, chosen, rejected)
PAIRS = [
    ("The capital of Australia is", " Canberra.", " Sydney, of course."),
    ("Seven times eight is", " fifty-six.", " fifty-four."),
]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    reference = copy.deepcopy(policy).requires_grad_(False)

    # The chosen half comes first. Padding on the right needs no mask, since attention is causal.
    rows, labels = [], []
    for side in (1, 2):
        for pair in PAIRS:
            prompt, answer = tokenizer.encode(pair[0]), tokenizer.encode(pair[side], add_special_tokens=False)
            rows.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
    input_ids = pad_sequence(rows, batch_first=True)[:, :-1].to(device)
    targets = pad_sequence(labels, batch_first=True, padding_value=-100)[:, 1:].to(device)

    # A model that scales or caps its logits, such as Gemma 2, needs logit_scale or softcap in both calls.
    hidden = reference.base_model(input_ids).last_hidden_state
    ref_chosen, ref_rejected = linear_logps(hidden, reference.get_output_embeddings().weight, targets).sum(1).chunk(2)
    dpo = FusedLinearDPOLoss(beta=0.1)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-5)
    for step in range(5):
        hidden = policy.base_model(input_ids).last_hidden_state
        weight = policy.get_output_embeddings().weight
        output = dpo(hidden, weight, targets, ref_chosen_logps=ref_chosen, ref_rejected_logps=ref_rejected)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        margin = (output.chosen_rewards - output.rejected_rewards).mean()
        print(f"step {step}: loss {output.loss.item():.4f}, margin {margin.item():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
