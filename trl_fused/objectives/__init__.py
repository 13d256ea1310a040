"""Log-probs to per-example losses: pure functions that the trainers and the loss modules share."""

from trl_fused.objectives.cpo import CPOObjective
from trl_fused.objectives.dpo import DPOObjective
from trl_fused.objectives.kto import KTOObjective
from trl_fused.objectives.orpo import ORPOObjective
from trl_fused.objectives.terms import PairTerms

__all__ = ["CPOObjective", "DPOObjective", "KTOObjective", "ORPOObjective", "PairTerms"]
