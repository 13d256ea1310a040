"""Starts several processes, as `trl dpo` does when it has a launcher's flags or several GPUs."""

import argparse
import os
import subprocess
import sys

import torch
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser

from trl_fused.cli.flags import Job
from trl_fused.compat.trl import resolve_accelerate_config_argument


def launcher_for(job: Job) -> list[str] | None:
    """The launcher's module and flags, or None to train in this process. Raises ValueError for an unknown flag."""
    others = resolve_accelerate_config_argument(job.others)
    unknown = {
        "torch.distributed.run": _unknown(get_args_parser(), others),
        "accelerate.commands.launch": _unknown(launch_command_parser(), others),
    }
    if all(unknown.values()):
        raise ValueError(f"Unknown flag {min(unknown.values(), key=len)[0]}. See `trl-fused {job.method} --help`.")
    devices = 1 if job.training.use_cpu else torch.accelerator.device_count()
    if "LOCAL_RANK" in os.environ or (not others and devices <= 1):
        return None
    if unknown["torch.distributed.run"]:
        return ["accelerate.commands.launch", *others]
    return ["torch.distributed.run", "--nproc_per_node", str(devices), *others]


def launch(launcher: list[str], job: Job, flags: list[str]) -> int:
    # The processes get the launcher's flags too, and pass over them.
    environment = {**os.environ, "LOCAL_RANK": "-1"}
    command = [sys.executable, "-m", *launcher, "--module", "trl_fused.cli", job.method, *flags]
    return subprocess.run(command, env=environment).returncode


def _unknown(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """The flags that the parser lacks, and words that follow no flag."""
    stray = [word for word in words[:1] if not word.startswith("--")]
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    return stray + [flag for flag in flags if flag not in parser._option_string_actions]
