"""Runs a transformers model on a batch and returns token scores, on the plain path or the fused one."""

from trl_fused.models.forward import concatenated_forward
from trl_fused.models.plan import Plan
from trl_fused.models.planner import Request, Run
from trl_fused.models.scorer import Scored, Scorer

__all__ = ["Plan", "Request", "Run", "Scored", "Scorer", "concatenated_forward"]
