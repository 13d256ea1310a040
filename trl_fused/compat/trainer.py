"""What we read of the private side of transformers' Trainer."""

from pathlib import Path
from typing import Any


def checkpoint_folder(trainer: Any, trial: Any) -> Path:
    """Where the trainer is about to save. A trial of a hyperparameter search has a folder of its own."""
    return Path(trainer._get_output_dir(trial)) / f"checkpoint-{trainer.state.global_step}"
