"""ORPO."""

from dataclasses import dataclass
from functools import partial

from trl.experimental import orpo

from trl_fused.objectives import ORPOObjective
from trl_fused.trainers.config import FusedFields
from trl_fused.trainers.reference_free import ReferenceFreeTrainer, read_labelled_pairs


@dataclass
class ORPOConfig(FusedFields, orpo.ORPOConfig):
    """TRL's `ORPOConfig`, with `use_fused_loss` and its overrides."""


class ORPOTrainer(ReferenceFreeTrainer, orpo.ORPOTrainer):
    """TRL's `ORPOTrainer`, with the same arguments. `args.use_fused_loss` picks the path, and `plan` reports it."""

    # TRL's NLL term covers the prompt too.
    _read = staticmethod(partial(read_labelled_pairs, score_chosen_prompt=True))

    def _objective(self) -> ORPOObjective:
        return ORPOObjective(self.beta)
