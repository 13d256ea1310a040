"""The examples of one pass, as the models get them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trl_fused.batch.examples import Examples
from trl_fused.batch.sequences import Sequences
from trl_fused.batch.transfer import to_device
from trl_fused.batch.tree import TokenTree, build_tree


@dataclass(frozen=True)
class Packing:
    tree: TokenTree
    places: Tensor  # [B, T] where each token of the padded batch lies in the tree's row
    sources: Tensor  # [N] the token of the row whose hidden state predicts each scored token

    def pick(self, hidden: Tensor) -> Tensor:
        """From the row's hidden states, the [N, H] that predict the scored tokens."""
        return hidden.flatten(0, -2).index_select(0, self.sources)


@dataclass(frozen=True)
class Layout:
    """The policy and the reference score the same layout, so that they tie exactly while their weights are equal."""

    examples: Examples  # on the CPU
    sequences: Sequences  # on the device, like the packing
    packing: Packing | None


def lay_out(examples: Examples, device: torch.device, packed: bool, sizes: Sequence[int] = ()) -> Layout:
    """Images can't be packed, so a batch that has any gets no packing."""
    sequences, packing = examples.sequences, None
    if packed and not sequences.extras:
        tree, paths = build_tree(sequences.tokens(), sizes)
        places = np.zeros(sequences.input_ids.shape, np.int64)
        places[sequences.attention_mask.numpy() > 0] = np.concatenate(paths)
        sources = places.ravel()[sequences.scored.numpy() - 1]
        packing = Packing(tree, torch.from_numpy(places), torch.from_numpy(sources))
    return Layout(examples, to_device(sequences, device), to_device(packing, device))
