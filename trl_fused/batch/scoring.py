"""Everything that one model call is asked to score."""

from dataclasses import dataclass, replace

from trl_fused.batch.packing import PackedLayout, pack
from trl_fused.batch.sequences import Sequences
from trl_fused.batch.transfer import to_device


@dataclass(frozen=True)
class ScoringInputs:
    """The first group gets gradients. A second, KTO's KL sequences, is only scored."""

    groups: list[Sequences]
    coupled: bool = True  # whether the two halves of all sequences share their prompts
    layout: PackedLayout | None = None

    def packed(self, min_bucket: int | None = None) -> "ScoringInputs":
        """The same with a packed layout. Images can't be packed, so a batch that has any stays as it is."""
        if self.layout is not None or any(group.extras for group in self.groups):
            return self
        layout = pack(to_device(self.groups, "cpu"), coupled=self.coupled, min_bucket=min_bucket)
        return replace(self, layout=to_device(layout, self.groups[0].input_ids.device))

    def check_ids(self, input_size: int | None, output_size: int | None) -> None:
        """On a GPU an id out of range ends the process, or reads another token's weights."""
        for group in self.groups:
            # Models with images may use placeholder ids that have no embedding.
            limits = [(group.targets, output_size), (group.input_ids, None if group.extras else input_size)]
            for ids, size in limits:
                if size is not None and len(outside := ids[(ids < 0) | (ids >= size)]):
                    raise ValueError(
                        f"Token id {int(outside[0])} is outside the model's vocabulary of {size} tokens. Check that "
                        "the tokenizer belongs to the model, or call model.resize_token_embeddings(len(tokenizer))."
                    )
