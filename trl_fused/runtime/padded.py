"""Runs a model on the padded batch."""

from typing import Any

from torch import Tensor, nn

from trl_fused.batch import Sequences
from trl_fused.kernels.head import Detail, TokenScores, score_logits


def run_padded(model: nn.Module, sequences: Sequences, router_logits: bool = False) -> Any:
    options = {"output_router_logits": True} if router_logits else {}
    return model(
        input_ids=sequences.input_ids,
        attention_mask=sequences.attention_mask,
        use_cache=False,
        **sequences.model_inputs(),
        **options,
    )


def predicting_rows(states: Tensor, sequences: Sequences) -> Tensor:
    """From states [B, T', D], the [N, D] that predict the scored tokens.

    Virtual tokens and expanded images lengthen a sequence before its completion, so positions count from the right.
    """
    batch, width = sequences.input_ids.shape
    if states.ndim != 3 or len(states) != batch or states.shape[1] < width:
        raise ValueError(f"The model returned shape {list(states.shape)} for {batch} rows of {width} tokens.")
    scored, added = sequences.scored.to(states.device), states.shape[1] - width
    return states.flatten(0, 1).index_select(0, scored + (scored // width + 1) * added - 1)


def score_output(output: Any, sequences: Sequences, detail: Detail) -> TokenScores:
    logits = predicting_rows(output.logits, sequences)
    return score_logits(logits, sequences.targets.to(logits.device), detail)
