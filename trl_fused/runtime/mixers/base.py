"""What the runtime asks of a way to mix tokens."""

from typing import ClassVar

from trl_fused.batch import TokenTree
from trl_fused.compat.patching import Patch
from trl_fused.model.anatomy import Anatomy


class Mixer:
    """This one serves a model that has attention alone."""

    unfolds: ClassVar[bool] = False  # its shapes follow the tree's branches, and not only the row's length

    def __init__(self, anatomy: Anatomy | None = None) -> None:
        pass

    def prepare(self, tree: TokenTree, for_graph: bool = False) -> TokenTree:
        """Adds the `tables` that `patches` needs. Those for a graph have shapes that follow the row's length alone."""
        return tree

    def fits_graph(self, tree: TokenTree) -> bool:
        return not self.unfolds

    def patches(self, tree: TokenTree) -> list[Patch]:
        """In force while the layers run on a prepared tree, and again while they are recomputed."""
        return []
