"""The flags of the training commands: TRL's, and a few of our own."""

import os
import sys
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
import trl
import yaml

import trl_fused
from trl_fused.cli.source import FileArguments

# CPO and ORPO come from trl.experimental, which warns of that on import.
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")


@dataclass
class CommandArguments:
    overwrite_output_dir: bool = field(default=False, metadata={"help": "Train even if output_dir holds a run."})


@dataclass(frozen=True)
class Job:
    method: str
    script: Any  # trl.ScriptArguments
    training: Any  # the method's config
    model: Any  # trl.ModelConfig
    mixture: Any  # trl.DatasetMixtureConfig
    files: FileArguments
    command: CommandArguments
    others: list[str]  # flags that only a launcher might know


class _Parser(trl.TrlParser):
    def error(self, message: str) -> NoReturn:
        # The usual usage text runs to a hundred lines.
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def parse_job(method: str, flags: list[str], **defaults: Any) -> Job:
    config = getattr(trl_fused, f"{method.upper()}Config")
    kinds = (trl.ScriptArguments, config, trl.ModelConfig, trl.DatasetMixtureConfig, FileArguments, CommandArguments)
    parser = _Parser(kinds, prog=f"trl-fused {method}", epilog="--config FILE reads flags from a YAML file.")
    parser.set_defaults(use_fused_loss=True, **defaults)
    if not torch.accelerator.is_available():
        # TRL's default of bf16 is an error without an accelerator.
        parser.set_defaults(use_cpu=True, bf16=False)
    flags = [part for flag in flags for part in (flag.split("=", 1) if flag.startswith("--config=") else [flag])]
    if flags[-1:] == ["--config"]:
        raise ValueError("--config needs the name of a YAML file.")
    try:
        return Job(method, *parser.parse_args_and_config(flags, return_remaining_strings=True))
    except yaml.YAMLError as error:
        raise ValueError(f"The file given as --config is not valid YAML: {error}") from None


def say(job: Job, message: str) -> None:
    if job.training.process_index == 0:
        print(f"trl-fused: {message}", file=sys.stderr)
