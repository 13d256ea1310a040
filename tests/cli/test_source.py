import json

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, IterableDataset
from trl import TrlParser

from trl_fused.cli.source import FileArguments, load_source
from trl_fused.data import check_rows

ROW = {"prompt": "p", "chosen": "c", "rejected": "r"}
ALPACA = {"instruction": "p", "input": "", "chosen": "c", "rejected": "r"}
CHAT = {name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in ROW.items()}


@pytest.fixture(autouse=True)
def private_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub: holds the splits of one data set, and records the requests."""
    splits, requests = {}, []

    def load_dataset(path, name, streaming):
        requests.append((path, name, streaming))
        if not splits:
            raise datasets.exceptions.DatasetNotFoundError("not there")
        return {split: rows.to_iterable_dataset() if streaming else rows for split, rows in splits.items()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return splits, requests


def listed(splits):
    return {split: list(rows) for split, rows in splits.items()}


@pytest.mark.parametrize("streaming", [False, True])
def test_flags_from_trls_parser_apply_to_a_file(tmp_path, streaming):
    (tmp_path / "a.csv").write_text("q,a,stars\np,c,4\n")
    argv = "--prompt_column q --completion_column a --label_column stars --label_threshold 3.5 --as_chat"
    (flags,) = TrlParser(FileArguments).parse_args_and_config(argv.split())
    splits = load_source("a.csv", flags, streaming=streaming)
    assert isinstance(splits["train"], IterableDataset if streaming else Dataset)
    assert listed(splits) == {"train": [{"prompt": CHAT["prompt"], "completion": CHAT["chosen"], "label": True}]}


def test_saved_folder_gives_all_its_splits():
    DatasetDict(train=Dataset.from_list([ALPACA] * 2), test=Dataset.from_list([ALPACA])).save_to_disk("saved")
    assert listed(load_source("saved", FileArguments())) == {"train": [CHAT] * 2, "test": [CHAT]}


@pytest.mark.parametrize("streaming", [False, True])
def test_folder_laid_out_like_a_hub_data_set_gives_its_splits(tmp_path, streaming):
    (tmp_path / "repo").mkdir()
    for split in ("train", "test"):
        (tmp_path / "repo" / f"{split}.jsonl").write_text(json.dumps(ALPACA))
    assert listed(load_source("repo", FileArguments(), streaming=streaming)) == {"train": [CHAT], "test": [CHAT]}


@pytest.mark.parametrize("streaming", [False, True])
def test_hub_rows_are_converted_in_the_splits_asked_for(hub, streaming):
    splits, requests = hub
    splits.update(train=Dataset.from_list([ALPACA]), other=Dataset.from_list([{"text": "no preference"}]))
    found = load_source("owner/name", FileArguments(), config="en", streaming=streaming, splits=["train", "test"])
    assert list(check_rows(found.pop("train"), "train")) == [CHAT] and not found
    assert requests == [("owner/name", "en", streaming)]
    with pytest.raises(ValueError, match=r"owner/name \(other\), row 0: completion is missing"):
        load_source("owner/name", FileArguments(), streaming=streaming)
    with pytest.raises(ValueError, match="has the splits train, other, not dev"):
        load_source("owner/name", FileArguments(), streaming=streaming, splits=["dev"])


def test_stream_keeps_one_set_of_columns_and_names_a_late_bad_row(hub):
    rows = [{"prompt": "p", "completion": "c", "label": n, "tools": t} for n, t in ((0, None), (1, "[1]"), (-1, None))]
    hub[0]["train"] = Dataset.from_list(rows).cast_column("label", ClassLabel(names=["yes", "no"]))
    stream = iter(load_source("owner/name", FileArguments(), streaming=True)["train"])
    assert [next(stream), next(stream)] == [{**rows[0], "label": True}, {**rows[1], "label": False}]
    with pytest.raises(ValueError, match="row 2: label is missing"):
        next(stream)


@pytest.mark.parametrize("name", ["rows.jsonl", "data/Rows.CSV", "./saved", "a/b/c"])
def test_missing_file_is_not_looked_for_on_the_hub(hub, name):
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        load_source(name, FileArguments())
    assert hub[1] == []


def test_unknown_name_says_where_it_was_looked_for(hub):
    with pytest.raises(FileNotFoundError, match="owner/name is neither a file here nor a data set on the hub"):
        load_source("owner/name", FileArguments())


def test_configuration_of_a_file_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(ROW))
    with pytest.raises(ValueError, match="--dataset_config"):
        load_source("a.jsonl", FileArguments(), config="en")
