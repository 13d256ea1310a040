"""What a run leaves for `compare`."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
FILE_NAME = "trl_fused_run.json"


@dataclass
class Record:
    logs: list[dict[str, Any]] = field(default_factory=list)
    precision: str | None = None  # "full" or "half"
    step_seconds: float | None = None
    peak_gib: float | None = None
    plan: str | None = None
    out_of_memory: bool = False

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE_NAME).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1))

    @staticmethod
    def load(folder: Path) -> "Record":
        """Also reads the state that any transformers Trainer saves, in the folder or in its last checkpoint."""
        checkpoints = sorted(folder.glob("checkpoint-*/trainer_state.json"), key=lambda path: (len(str(path)), path))
        found = [
            path for path in (folder / FILE_NAME, folder / "trainer_state.json", *checkpoints[-1:]) if path.is_file()
        ]
        if not found:
            raise ValueError(f"{folder} holds no run: it has no {FILE_NAME}, trainer_state.json or checkpoint.")
        try:
            content = json.loads(found[0].read_text())
            if found[0].name != FILE_NAME:
                return Record(content["log_history"])
            if content.pop("format_version") <= FORMAT_VERSION:
                return Record(**content)
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{found[0]} is damaged: {error}") from None
        raise ValueError(f"{found[0]} was written by a later trl_fused. Upgrade to read it.")
