"""Sequence log-probs of a batch of pairs, for a training loop of one's own."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from trl_fused.batch import ScoringInputs, Sequences, build_sequences, join_prompts, to_device
from trl_fused.kernels.head import Detail, TokenScores
from trl_fused.model.weights import is_sharded
from trl_fused.plan.planner import Request, Run
from trl_fused.runtime.check import Findings
from trl_fused.runtime.scorer import Scorer

# Findings hold no reference to their model, so this keeps none alive.
_FINDINGS: WeakKeyDictionary[nn.Module, dict[Any, Findings]] = WeakKeyDictionary()


def concatenated_forward(
    model: nn.Module,
    batch: Mapping[str, Tensor],
    max_length: int | None = 2048,
    *,
    use_fused_loss: bool = True,
    truncation_mode: str = "keep_start",
) -> dict[str, Tensor]:
    """Scores the chosen and the rejected completions of B pairs in one pass.

    Args:
        model: A transformers causal language model. The first call checks what it can take.
        batch: `prompt_input_ids`, `prompt_attention_mask`, `completion_input_ids` and `completion_attention_mask`, with
            2B rows each and the chosen half first. Padding may be on either side. Other entries go to the model.
        max_length: Each row keeps at most this many tokens.
        use_fused_loss: False uses the model's own forward pass and full logits.
        truncation_mode: `"keep_start"` or `"keep_end"`.

    Returns:
        `chosen_logps` and `rejected_logps`, `[B]` and differentiable; `chosen_lengths` and `rejected_lengths`, `[B]`
        counts of scored tokens; `mean_chosen_logits` and `mean_rejected_logits`, scalars over those tokens.
    """
    sequences = join_prompts(batch, max_length, truncation_mode)
    scorer = scorer_for(model, Request(use_fused_loss), sequences.input_ids.shape[1])
    inputs = inputs_for(scorer, sequences)
    scores = scorer.score(model, inputs, Detail.METRICS).groups[0]
    chosen = torch.arange(len(sequences.lengths)) < len(sequences.lengths) // 2
    return summarize(scores.logps.sum(1), scores, inputs.groups[0], chosen)


def inputs_for(scorer: Scorer, sequences: Sequences) -> ScoringInputs:
    """Checks sequences that are on the CPU, and moves them to the scorer's device."""
    inputs = ScoringInputs([sequences])
    inputs.check_ids(scorer.anatomy.input_size, scorer.anatomy.output_size)
    return to_device(inputs.packed() if scorer.plan.packing else inputs, scorer.run.device)


def scorer_for(model: nn.Module, request: Request, max_width: int | None) -> Scorer:
    """A scorer outside a trainer. The model is checked again whenever its structure, mode or precision changes."""
    weight = next(model.parameters())
    sharded = is_sharded(model)
    scorer = Scorer(model, request, Run(weight.device, sharded, max_width))
    if scorer.plan.verified:
        return scorer
    kind = weight.device.type
    state = (
        tuple((id(module), module.training, vars(module).get("p")) for module in model.modules()),
        (weight.device, weight.dtype, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)),
        (scorer.anatomy.config._attn_implementation, scorer.plan.packing),
    )
    known = _FINDINGS.setdefault(model, {})
    if state in known:
        scorer.adopt(known[state])
    else:
        # Not the DDP wrapper, whose forward pass other processes would have to join.
        scorer.verify(model if sharded else scorer.anatomy.model)
        known[state] = scorer.findings
    return scorer


def summarize(logps: Tensor, scores: TokenScores, sequences: Sequences, chosen: Tensor) -> dict[str, Tensor]:
    """The result of `concatenated_forward`, given each sequence's log-prob and which sequences are `chosen`."""
    assert scores.mean_logit is not None
    summary, chosen = {}, chosen.to(logps.device)
    for side, rows in (("chosen", chosen), ("rejected", ~chosen)):
        lengths = sequences.loss_mask[rows].sum(1)
        summary[f"{side}_logps"] = logps[rows]
        summary[f"{side}_lengths"] = lengths
        summary[f"mean_{side}_logits"] = scores.mean_logit[rows].sum() / lengths.sum().clamp(min=1)
    return summary


@torch.no_grad()
def score_examples(model: nn.Module, examples: Sequence[Sequence[tuple[list[int], int]]], fused: bool = True) -> Tensor:
    """Summed log-probs, [examples, sequences of each] on the CPU, in the model's present mode and autocast.

    Each sequence is its token ids and the length of its prompt, which isn't scored.
    """
    results = []
    for start in range(0, len(examples), 8):
        flat = [sequence for side in zip(*examples[start : start + 8], strict=True) for sequence in side]
        ids = nn.utils.rnn.pad_sequence([torch.tensor(tokens) for tokens, _ in flat], True, -100)
        answers = torch.arange(ids.shape[1]) >= torch.tensor([prompt for _, prompt in flat])[:, None]
        sequences = build_sequences(ids, ids >= 0, answers)
        scorer = scorer_for(model, Request(fused), ids.shape[1])
        inputs = to_device(ScoringInputs([sequences], coupled=len(examples[0]) == 2), scorer.run.device)
        results.append(scorer.score(model, inputs).groups[0].logps.sum(1).view(len(examples[0]), -1).t())
    return torch.cat(results).cpu()
