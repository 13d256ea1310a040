"""The three ways to score a batch with a model: full logits, the fused head, and the fused head on a packed row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.batch import Sequences
from trl_fused.kernels.head import Detail, TokenScores, score_logits
from trl_fused.model.anatomy import Anatomy
from trl_fused.runtime.head_tap import LogitRecipe, Projection, tapped_head, zero_from


def run_padded(model: nn.Module, sequences: Sequences, router_logits: bool = False) -> Any:
    options = {"output_router_logits": True} if router_logits else {}
    return model(
        input_ids=sequences.input_ids,
        attention_mask=sequences.attention_mask,
        use_cache=False,
        **sequences.extras,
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


@dataclass(frozen=True)
class FusedHead:
    anatomy: Anatomy
    recipe: LogitRecipe
    workspace_mib: float | None = None
    adds_to_grad: bool = False

    def score(self, projection: Projection, hidden: Tensor, sequences: Sequences, detail: Detail) -> TokenScores:
        return projection.score(hidden, sequences.targets, self.recipe, detail, self.workspace_mib, self.adds_to_grad)

    def score_sources(
        self, projection: Projection, hidden: Tensor, groups: list[Sequences], sources: list[Tensor], detail: Detail
    ) -> list[TokenScores]:
        """Scores each group from a packed row's hidden states [T, H]."""
        first = self.score(projection, hidden.index_select(0, sources[0]), groups[0], detail)
        with torch.no_grad():
            others = zip(groups[1:], sources[1:], strict=True)
            return [first, *(self.score(projection, hidden[rows], group, Detail.LOGPS) for group, rows in others)]

    def during(
        self, forward: Callable[[], Any], score: Callable[[Projection, Tensor], list[TokenScores]]
    ) -> tuple[list[TokenScores], Any]:
        """Calls `score` on the head's input within the model's `forward`. Returns its scores and the model's output.

        DDP, FSDP and ZeRO prepare the backward pass from hooks on the outputs of modules. The log-probs can't be those
        outputs, which get capped, scaled and cast, so a zero goes through them and orders the backward pass.
        """
        found: list[TokenScores] = []

        def stand_in(projection: Projection, hidden: Tensor) -> Tensor:
            found.extend(score(projection, hidden))
            return zero_from(found[0].logps).repeat(*hidden.shape[:-1], 1)

        with tapped_head(self.anatomy, stand_in):
            output = forward()
        logps = found[0].logps + zero_from(output.logits).to(found[0].logps.device)
        return [found[0]._replace(logps=logps), *found[1:]], output
