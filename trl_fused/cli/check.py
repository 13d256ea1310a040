"""`trl-fused check`: what training would make of a file."""

from __future__ import annotations

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trl_fused.cli.source import FileArguments, read_split

if TYPE_CHECKING:
    from trl_fused.data.survey import Model

_MAX_LENGTH = 1024  # the default of TRL's configs
_FILE_FLAGS = [field for field in fields(FileArguments) if field.name not in ("eval_dataset_name", "keep_columns")]


def main(argv: list[str]) -> int:
    """Returns 1 if a trainer would refuse the rows. A file that cannot be read raises `ValueError` or `OSError`."""
    args = _parser().parse_args(argv)
    if args.model_name_or_path is None and (args.max_length is not None or args.trust_remote_code):
        flag = "--max_length" if args.max_length is not None else "--trust_remote_code"
        raise ValueError(f"{flag} needs a tokenizer. Pass --model_name_or_path too; its weights are not loaded.")
    if args.max_length is not None and args.max_length < 1:
        raise ValueError(f"--max_length is {args.max_length}. Pass a positive number of tokens.")

    from trl_fused.cli.check_view import print_report
    from trl_fused.data.export import check_target, export
    from trl_fused.data.report import build_report
    from trl_fused.data.rows import IMAGE_COLUMNS

    if args.export is not None:
        check_target(args.export)
    flags = FileArguments(**{field.name: getattr(args, field.name) for field in _FILE_FLAGS})
    loaded = read_split(args.file, flags, config=args.dataset_config, split=args.split)
    if args.model_name_or_path is not None and set(IMAGE_COLUMNS) & set(loaded.placed.column_names):
        raise ValueError(f"{args.file} has images, whose tokens check cannot count. Leave out --model_name_or_path.")

    report = build_report(loaded, None if args.model_name_or_path is None else _load_model(args))
    if args.export is not None:
        export(loaded.dataset, args.export)
    report["exported"] = None if args.export is None else str(args.export)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 1 if report["errors"] else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trl-fused check",
        description="Report what training would make of a file of preferences. Loads no weights.",
        allow_abbrev=False,
    )

    def option(name: str, **settings: Any) -> None:
        # As in the training commands, a flag may be spelled with underscores or hyphens.
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **settings)

    parser.add_argument("file", metavar="FILE", help="A file, a folder saved by datasets, or a data set on the hub.")
    option("model_name_or_path", metavar="M", help="Count tokens with this model's tokenizer, rather than characters.")
    option("max_length", type=int, metavar="N", help=f"The length that training cuts at (default: {_MAX_LENGTH}).")
    option("trust_remote_code", action="store_true", help="Let the model run its own tokenizer and config code.")
    option("dataset_config", metavar="NAME", help="The configuration of a data set on the hub.")
    option("split", default="train", metavar="NAME", help="The split of a folder or a hub data set (default: train).")
    for field in _FILE_FLAGS:
        if field.name == "as_chat":
            option(field.name, action="store_true", **field.metadata)
        elif field.name == "label_threshold":
            option(field.name, type=float, metavar="X", **field.metadata)
        else:
            option(field.name, metavar="NAME", **field.metadata)
    option("json", action="store_true", help="Print the report as JSON.")
    option("export", type=Path, metavar="PATH", help="Write the rows in TRL's format to a new .jsonl or .parquet file.")
    return parser


def _load_model(args: argparse.Namespace) -> Model:
    from transformers import AutoConfig, AutoTokenizer

    from trl_fused.data.survey import Model

    name = args.model_name_or_path
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=args.trust_remote_code)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"Cannot load the tokenizer of {name}. Check the name or the folder. ({cause})") from None
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code).get_text_config()
    except (OSError, ValueError):  # an adapter, or a tokenizer on its own; the report says so
        config = None
    return Model(tokenizer, getattr(config, "vocab_size", None), args.max_length or _MAX_LENGTH)
