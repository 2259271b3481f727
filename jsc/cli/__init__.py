"""The ``jsc`` command: train, certify and attack."""

import sys
from collections.abc import Sequence

import jax

import jsc
from jsc.cli import arguments, commands, report

_MISTAKES = (
    ImportError,
    MemoryError,
    OSError,
    ValueError,
    jax.errors.JaxRuntimeError,
    jsc.ConvergenceError,
    jsc.TrainingError,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A mistake gives one line on standard error."""
    args = arguments.parser().parse_args(argv)
    try:
        getattr(commands, args.command)(args)
    except _MISTAKES as error:
        print(f"jsc: error: {report.one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resume = " Repeat the command to resume." if args.command == "train" else ""
        print(f"jsc: interrupted.{resume}", file=sys.stderr)
        return 130
    return 0
