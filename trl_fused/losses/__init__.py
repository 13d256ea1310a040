"""The head and an objective in one module, for a training loop of one's own. Nothing here imports TRL."""

from trl_fused.losses.kto import FusedLinearKTOLoss
from trl_fused.losses.paired import FusedLinearCPOLoss, FusedLinearDPOLoss, FusedLinearORPOLoss, FusedLinearSimPOLoss

__all__ = [
    "FusedLinearCPOLoss",
    "FusedLinearDPOLoss",
    "FusedLinearKTOLoss",
    "FusedLinearORPOLoss",
    "FusedLinearSimPOLoss",
]
