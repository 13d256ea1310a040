"""Where a command's rows come from: a file, a folder or the hub."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

    from trl_fused.cli.flags import Job
    from trl_fused.data.load import Loaded, Options

_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".gz", ".xlsx", ".xls", ".arrow")


@dataclass
class FileArguments:
    """How to read rows that are not in one of the known layouts as they stand."""

    prompt_column: str | None = field(default=None, metadata={"help": "The column that holds the prompt."})
    chosen_column: str | None = field(default=None, metadata={"help": "The column that holds the preferred answer."})
    rejected_column: str | None = field(default=None, metadata={"help": "The column that holds the other answer."})
    completion_column: str | None = field(
        default=None, metadata={"help": "The column that holds the answer of a labelled row."}
    )
    label_column: str | None = field(
        default=None, metadata={"help": "The column that says whether the completion is desirable."}
    )
    label_threshold: float | None = field(
        default=None, metadata={"help": "Read the labels as scores, desirable from this value up."}
    )
    as_chat: bool = field(
        default=False,
        metadata={"help": "Make plain text a user's message and an assistant's answer, so the chat template applies."},
    )
    keep_columns: list[str] = field(
        default_factory=list, metadata={"help": "Columns of your own, such as an id, to carry along with the rows."}
    )
    eval_dataset_name: str | None = field(
        default=None, metadata={"help": "Evaluate on this file, folder or data set on the hub."}
    )


def load_splits(job: Job, splits: Collection[str]) -> dict[str, Dataset | IterableDataset]:
    """Those of `splits` that a job's data has. The rows of `--eval_dataset_name` are its test split."""
    import trl

    script, files = job.script, job.files
    streaming = script.dataset_streaming or job.mixture.streaming
    if job.mixture.datasets:
        found = {split: rows for split, rows in trl.get_dataset(job.mixture).items() if split in splits}
    elif script.dataset_name is None:
        raise ValueError("Name the data with --dataset_name: a file, a folder or a data set on the hub.")
    else:
        found = load_source(
            script.dataset_name, files, config=script.dataset_config, streaming=streaming, splits=splits
        )
    if files.eval_dataset_name is not None and script.dataset_test_split in splits:
        other = load_source(files.eval_dataset_name, files, splits=[script.dataset_test_split, "train"])
        found[script.dataset_test_split] = other.get(script.dataset_test_split, other.get("train"))
    return found


def load_source(
    name: str,
    flags: FileArguments,
    *,
    config: str | None = None,
    streaming: bool = False,
    splits: Collection[str] | None = None,
) -> dict[str, Dataset | IterableDataset]:
    """Each split's rows in TRL's format. A file is a `train` split.

    Args:
        name: A file, a folder, or the name of a data set on the hub.
        flags: How to read the rows.
        config: The configuration of a hub data set.
        streaming: Return streams.
        splits: Convert and return only these, of those that exist. A hub data set may have other splits that hold no
            preferences.
    """
    from datasets import IterableDataset

    from trl_fused.data.load import read_stream

    found = _find(name, config, streaming)
    wanted = [split for split in found if splits is None or split in splits]
    if not wanted:
        raise ValueError(
            f"{name} has the splits {', '.join(found)}, not {' or '.join(splits or ())}. Name one of them."
        )
    result = {}
    for split in wanted:
        if isinstance(found[split], IterableDataset):
            result[split] = read_stream(found[split], f"{name} ({split})", _options(flags))
        else:
            dataset = _read(found[split], f"{name} ({split})", flags).dataset
            result[split] = dataset.to_iterable_dataset() if streaming else dataset
    return result


def read_split(name: str, flags: FileArguments, *, config: str | None, split: str) -> Loaded:
    """One split, with what was found while reading it."""
    found = _find(name, config, streaming=False)
    if split not in found:
        raise ValueError(f"{name} has the splits {', '.join(found)}, not {split}. Pass one as --split.")
    return _read(found[split], f"{name} ({split})", flags)


def _find(name: str, config: str | None, streaming: bool) -> dict[str, Any]:
    """Each split as the path of a file or as unconverted rows."""
    import datasets

    from trl_fused.data.load import saved_splits

    path = Path(name).expanduser()
    local: dict[str, Any] | None = None
    if path.is_dir():
        local = saved_splits(path)
    elif path.exists() or _looks_like_a_path(name):
        local = {"train": path}
    if local is not None:
        if config is not None:
            raise ValueError(f"{name} is local and has no configuration {config!r}. Leave out --dataset_config.")
        return local
    try:
        return dict(datasets.load_dataset(str(path) if path.is_dir() else name, name=config, streaming=streaming))
    except datasets.exceptions.DatasetGenerationError as error:
        raise ValueError(f"{name} cannot be read: {error.__cause__ or error}") from None
    except (FileNotFoundError, ConnectionError) as error:
        what = "a folder without data files" if path.is_dir() else "neither a file here nor a data set on the hub"
        raise FileNotFoundError(f"{name} is {what}: {error}") from None


def _looks_like_a_path(name: str) -> bool:
    """A hub name is `name` or `owner/name`."""
    if name.startswith("hf://"):
        return False
    return (
        name.lower().endswith(_FILE_SUFFIXES) or name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name
    )


def _options(flags: FileArguments) -> Options:
    from trl_fused.data.load import Options

    names = ("prompt", "chosen", "rejected", "completion", "label")
    columns = {name: column for name in names if (column := getattr(flags, f"{name}_column")) is not None}
    return Options(columns, flags.label_threshold, flags.as_chat)


def _read(source: Path | Dataset, name: str, flags: FileArguments) -> Loaded:
    from trl_fused.data.load import read_dataset, read_path

    if isinstance(source, Path):
        return read_path(source, _options(flags))
    return read_dataset(source, name, _options(flags))
