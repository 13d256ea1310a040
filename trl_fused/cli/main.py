"""Picks the subcommand. Imports nothing heavy, so that help comes at once."""

import sys
import warnings
from collections.abc import Callable
from importlib import import_module

from trl_fused.cli.escape import printable

METHODS = ("dpo", "kto", "cpo", "orpo")
_USAGE = """\
usage: trl-fused COMMAND [flags]

  demo                    Train a small model for a few steps, unfused and fused, and compare the runs.
  check FILE              Report what training would make of a data file. Loads no weights.
  compare METHOD [flags]  Train unfused and fused from one seed, and say whether the metrics agree.
  dpo | kto | cpo | orpo  Train. Takes the flags and YAML files of `trl dpo` and `trl kto`.

`trl-fused COMMAND --help` lists a command's flags.
"""


def main(argv: list[str]) -> int:
    """Returns the exit status: 1 for runs that differ or data that is refused, and 2 for any other mistake."""
    if not argv or argv[0] in ("-h", "--help"):
        print(_USAGE, end="")
        return 0 if argv else 2
    return reporting_mistakes(lambda: _dispatch(argv[0], argv[1:]))


def reporting_mistakes(action: Callable[[], int]) -> int:
    # A warning about the user's data needs no line of our source.
    warnings.formatwarning = lambda message, *_, **__: f"trl-fused: warning: {message}\n"  # type: ignore[misc]
    try:
        return action()
    except (ValueError, OSError, NotImplementedError, ImportError) as error:
        print(f"trl-fused: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _dispatch(command: str, flags: list[str]) -> int:
    if command in METHODS:
        return import_module("trl_fused.cli.train").main(command, flags)
    if command in ("demo", "check", "compare"):
        return import_module(f"trl_fused.cli.{command}").main(flags)
    raise ValueError(f"There is no command {command!r}. The commands are demo, check, compare, {', '.join(METHODS)}.")


def run() -> None:
    sys.exit(main(sys.argv[1:]))
