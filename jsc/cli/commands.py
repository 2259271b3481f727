"""``jsc train``, ``jsc certify`` and ``jsc attack``."""

import os
from argparse import Namespace
from pathlib import Path

import jax
import numpy as np

import jsc
from jsc import files
from jsc.cli import evaluation, selection
from jsc.cli.preprocessing import Preprocessing
from jsc.cli.record import Record
from jsc.cli.report import Report, say
from jsc.cli.selection import Selection
from jsc.datasets.api import read
from jsc.extras import require
from jsc.training.checkpoint import CheckpointError


def train(args: Namespace) -> None:
    """Train a model, or finish an interrupted run; then save it and certify the test data."""
    _check_outputs(args)
    parts = read(args.data, args.data_dir)
    data, test = selection.select(parts, "train"), selection.select(parts, "test")
    classes, y = np.unique(data.y, return_inverse=True)
    preprocessing = Preprocessing.choose(data.x, args.preprocess)
    signals = preprocessing.apply(data.x)
    radius = args.radius and preprocessing.signal_radius(args.radius, signals)
    settings = {
        "atoms": args.atoms or max(min(256, *signals.x.shape), 2 * len(classes)),
        **{name: vars(args)[name] for name in ("lam", "l2", "positive", "epochs", "batch_size")},
    }
    say("Training on", data.description)
    say("Data", f"{len(classes)} classes, samples of shape {data.x.shape[1:]}")
    say("Preprocessing", str(preprocessing))
    say("Model", f"{settings['atoms']} atoms, lam {settings['lam']:g}")

    checkpoint = args.out.with_name(args.out.name + ".checkpoint")
    if args.restart:
        checkpoint.unlink(missing_ok=True)
    if checkpoint.exists():
        say("Resuming from", str(checkpoint))
    try:
        model = jsc.fit(
            signals.x,
            y,
            key=jax.random.key(args.seed),
            radius=radius,
            progress=not args.quiet,
            checkpoint=checkpoint,
            **settings,
        )
    except CheckpointError as error:
        raise ValueError(f"{error} --restart deletes it.") from error
    shape, trained_on = data.x.shape[1:], selection.fingerprint(parts)
    record = Record(model, preprocessing, classes.tolist(), shape, trained_on)
    record.save(args.out, settings | {"radius": args.radius, "seed": args.seed})
    checkpoint.unlink(missing_ok=True)
    say("Saved", str(args.out))
    _finish(args, _certified(args, record, test), args.radius)


def certify(args: Namespace) -> None:
    """Certify a saved model."""
    _finish(args, _certified(args, *_inputs(args)))


def attack(args: Namespace) -> None:
    """Attack a saved model, and set the result beside its certificates."""
    if args.radius and max(args.radii or [0]) > args.radius:
        raise ValueError(f"--radii must not exceed the attack's budget, --radius {args.radius:g}.")
    record, data = _inputs(args)
    report = _certified(args, record, data)._replace(budget=args.radius)
    attacked = evaluation.attack(
        record,
        report.data.x,
        report.certified.label,
        budgets=sorted({args.radius, *(args.radii or report.round_radii())}) if args.radius else [],
        steps=args.steps,
        key=jax.random.key(args.seed),
        progress=not args.quiet,
    )
    _finish(args, report._replace(attacked=attacked))
    if args.examples:
        with files.replacing(args.examples) as scratch, scratch.open("wb") as file:
            np.savez(file, x=attacked.x, y=report.data.y, index=report.data.rows)
        say("Wrote", str(args.examples))


def _inputs(args: Namespace) -> tuple[Record, Selection]:
    _check_outputs(args)
    record = Record.load(args.model, args.preprocess)
    parts = read(args.data, args.data_dir)
    data = selection.select(parts, args.split or selection.unseen_split(parts, record.trained_on))
    record.check_shape(data.x)
    say("Preprocessing", str(record.preprocessing))
    return record, data


def _certified(args: Namespace, record: Record, data: Selection) -> Report:
    data = data.at_most(args.limit, args.seed)
    y = record.indices(data.y)
    certified = evaluation.certify(record, data.x, args.method, not args.quiet)
    return Report(data, y, record.classes, certified)


def _finish(args: Namespace, report: Report, trained_radius: float | None = None) -> None:
    radii = args.radii or sorted({*report.round_radii(), *filter(None, [trained_radius])})
    report.print(radii)
    for path, write in [(args.results, report.write), (args.plot, report.plot)]:
        if path:
            write(path, radii)
            say("Wrote", str(path))


def _check_outputs(args: Namespace) -> None:
    """Fail now, not after the work, and never write over an input."""
    options = vars(args)
    taken = [Path(options[name]).expanduser() for name in ("data", "model") if name in options]
    for path in filter(None, map(options.get, ("out", "results", "plot", "examples"))):
        if path.resolve() in map(Path.resolve, taken):
            raise ValueError(f"{path} is already an input or output here. Choose another name.")
        taken.append(path)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Give the name of a file to write.")
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise PermissionError(f"Cannot write {path}: {folder} is not a writable folder.")
    if "out" in options and args.out.exists() and args.out.stat().st_size:
        try:
            jsc.load(args.out)
        except ValueError as error:
            raise FileExistsError(
                f"{args.out} exists and is not a jsc model. Delete it or choose another name."
            ) from error
    if args.plot:
        require("matplotlib", "plots")
