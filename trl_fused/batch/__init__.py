"""Examples, their prefix tree, and the schedule that cuts a step into passes. All of it is worked out on the CPU."""

from trl_fused.batch.examples import Examples
from trl_fused.batch.layout import Layout, lay_out
from trl_fused.batch.schedule import PassSizes, schedule
from trl_fused.batch.sequences import Sequences, build_sequences, join_prompts, pad_to
from trl_fused.batch.transfer import to_device
from trl_fused.batch.tree import TokenTree, build_tree

__all__ = [
    "Examples",
    "Layout",
    "PassSizes",
    "Sequences",
    "TokenTree",
    "build_sequences",
    "build_tree",
    "join_prompts",
    "lay_out",
    "pad_to",
    "schedule",
    "to_device",
]
