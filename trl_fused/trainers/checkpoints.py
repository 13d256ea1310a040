"""What we add to a checkpoint. Stock TRL passes over these files, and we do without them in one of its own."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from trl_fused.model.weights import read_weights, write_weights

FORMAT_VERSION = 1
_STATE = "trl_fused_state.json"
# Not *.safetensors, which tools that load a model folder take for the model's own shards.
_REFERENCE = "trl_fused_reference.weights"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{uuid4().hex}.tmp")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def save_state(folder: Path, num_tokens: int, synced_reference: nn.Module | None, writes: bool) -> None:
    """Every process must call this."""
    weights = {}
    if synced_reference is not None:
        weights = {name: tensor for name, tensor in read_weights(synced_reference) if writes}
    if not writes:
        return
    if weights:
        with atomic_path(folder / _REFERENCE) as draft:
            save_file(weights, draft)
    with atomic_path(folder / _STATE) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "num_tokens": num_tokens}))


def load_state(folder: Path, synced_reference: nn.Module | None, sync_steps: int) -> int:
    """Restores the reference model, and returns the number of tokens seen."""
    if not (folder / "trainer_state.json").is_file():
        raise ValueError(f"{folder} is not a whole checkpoint: it has no trainer_state.json. Resume from another.")
    progress = json.loads((folder / "trainer_state.json").read_text())
    if (folder / _STATE).exists():
        state = json.loads((folder / _STATE).read_text())
        if state["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} was written by a later trl_fused. Upgrade to resume from it.")
        num_tokens = state["num_tokens"]
    else:
        num_tokens = max((entry.get("num_tokens", 0) for entry in progress["log_history"]), default=0)
    if synced_reference is not None and (folder / _REFERENCE).exists():
        write_weights(synced_reference, load_file(folder / _REFERENCE))
    elif synced_reference is not None and progress["global_step"] >= sync_steps:
        warnings.warn(f"{folder} holds no synced reference model, so the reference starts afresh.", stacklevel=2)
    return int(num_tokens)


class Resumable(Trainer):
    """What all four trainers do about checkpoints."""


class ResumableReference(Resumable):
    """Saves and restores the token count and a synced reference, for DPO and KTO."""

    def _synced_reference(self) -> nn.Module | None:
        return self.ref_model if self.args.sync_ref_model else None

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # Ours come first: the trainer's state, written last, marks a checkpoint as whole.
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        save_state(folder, self._add_up_tokens(), self._synced_reference(), self.args.should_save)
        super()._save_checkpoint(model, trial)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        if folder:
            self._resume_tokens(load_state(Path(str(folder)), self._synced_reference(), self.args.ref_model_sync_steps))
        return super().train(resume_from_checkpoint, *args, **kwargs)
