"""The commands' options."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from jsc.cli import report
from jsc.cli.preprocessing import KINDS

_DATA = "mnist, fashion_mnist, cifar10, tfds:NAME, a folder of IDX files or an .npz file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jsc: error: {report.one_line(message)}. See {self.prog} --help.\n")


def _number(kind: type, wanted: str, valid: Callable[[Any], bool]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not valid(value := kind(text)):
            raise argparse.ArgumentTypeError(f"must be {wanted}; got {text}")
        return value

    number.__name__ = kind.__name__  # argparse says "invalid int value"
    return number


_count = _number(int, "at least 1", lambda value: value >= 1)
_seed = _number(int, "from 0 to 4294967295", lambda value: 0 <= value < 2**32)
_positive = _number(float, "finite and positive", lambda value: 0 < value < math.inf)
_length = _number(float, "finite, and zero or positive", lambda value: 0 <= value < math.inf)


def _path(*suffixes: str) -> Callable[[str], Path]:
    def path(text: str) -> Path:
        if suffixes and Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text} must end in {' or '.join(suffixes)}")
        return Path(text).expanduser()

    return path


def parser() -> argparse.ArgumentParser:
    """The parser of ``jsc``."""
    top = _Parser(prog="jsc", description="Sparse-coding classifiers with certified ℓ2 radii.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "Train a model, save it, and certify it on the test data.")
    add = train.add_argument
    add("data", metavar="DATA", help=_DATA)
    add("--out", required=True, type=_path(), metavar="MODEL", help="the model file to write")
    add("--radius", type=_positive, help="train the certificate at this radius, in DATA's units")
    add("--atoms", type=_count, help="default: 256, or fewer for small data")
    add("--lam", type=_positive, default=0.1, help="the ℓ1 weight, after preprocessing (0.1)")
    add("--l2", type=_length, default=0.0, help="the elastic-net weight (0)")
    add("--positive", action="store_true", help="non-negative codes")
    add("--epochs", type=_count, help="default: 20, or enough for 2,000 steps")
    add("--batch-size", type=_count, help="default: 128, or 256 with --radius")
    add("--preprocess", choices=KINDS, help="default: normalize for images, scale for tables")
    add("--restart", action="store_true", help="discard an interrupted run's checkpoint")
    _add_shared(train, "--results")

    certify = command("certify", "Prove a radius for each sample within which its label holds.")
    _add_inputs(certify)
    _add_shared(certify, "--results", "--out")

    attack = command("attack", "Search for the smallest change of each sample's label.")
    _add_inputs(attack)
    add = attack.add_argument
    add("--radius", type=_positive, help="run PGD with this budget instead, in DATA's units")
    add("--steps", type=_count, help="steps of the attack")
    add("--examples", type=_path(".npz"), metavar="FILE", help="save the attacked samples")
    _add_shared(attack, "--results", "--out", limit=200)
    return top


def _add_inputs(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", type=_path(), metavar="MODEL", help="a file from jsc train or jsc.save")
    add("data", metavar="DATA", help=_DATA)
    add("--split", choices=("test", "train", "all"), help="default: what training did not see")
    add("--preprocess", choices=("normalize", "none"), help="for a model that records none")


def _add_shared(command: argparse.ArgumentParser, *results: str, limit: int | None = None) -> None:
    add = command.add_argument
    table, picture = _path(".csv", ".json"), _path(".png", ".pdf", ".svg")
    add(*results, type=table, metavar="FILE", help="write per-sample results, as .csv or .json")
    add("--plot", type=picture, metavar="FILE", help="plot accuracy against radius")
    add("--radii", type=_length, nargs="+", metavar="R", help="the summary's rows, in DATA's units")
    add("--method", choices=("dual", "paper"), default="dual", help="the certificate (dual)")
    add("--limit", type=_count, default=limit, help=f"evaluate this many rows ({limit or 'all'})")
    add("--seed", type=_seed, default=0, help="fixes every random choice (0)")
    add("--data-dir", type=_path(), metavar="DIR", help="holds named sets (JSC_DATA_DIR)")
    add("--quiet", action="store_true", help="show no progress bars")
