"""Token ids to model inputs: the padded batch that both paths share, and the packed layout derived from it."""

from trl_fused.batch.packing import PackedLayout, PackedRow, pack
from trl_fused.batch.scoring import ScoringInputs
from trl_fused.batch.sequences import Sequences, build_sequences, join_prompts, pad_to
from trl_fused.batch.transfer import to_device

__all__ = [
    "PackedLayout",
    "PackedRow",
    "ScoringInputs",
    "Sequences",
    "build_sequences",
    "join_prompts",
    "pack",
    "pad_to",
    "to_device",
]
