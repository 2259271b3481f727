"""Figure 1: the encoder gap against s, on synthetic signals, MNIST and CIFAR-10."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import jsc
from experiments import common
from experiments.synthetic import setting
from jsc import datasets, plots, synthetic


class _Panel(NamedTuple):
    title: str
    source: str
    dictionary: Array
    x: Array
    lams: tuple[float, ...]


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    parser = common.parser(__doc__, "encoder_gap")
    parser.add_argument("--model", type=Path, help="MNIST's λ = 0.2 model, in place of training it")
    parser.add_argument(
        "--cifar", help="CIFAR-10 as a path or tfds:NAME (cifar10; left out with --quick)"
    )
    parser.add_argument("--cifar-label", help="what the figure calls that data")
    args = parser.parse_args(argv)
    n = 40 if args.quick else 500
    keys = jax.random.split(jax.random.key(args.seed), 4)

    dictionary = setting(keys[0]).dictionary
    x, _ = synthetic.sparse_signals(keys[1], dictionary, n, noise=0.1)
    source = "Synthetic: 15 non-zeros, noise of deviation 0.1"
    panels = {
        "synthetic": _Panel("(a) Synthetic", source, dictionary, x, (0.2, 0.3, 0.4, 0.5, 0.6))
    }
    panels["mnist"] = _mnist(args, n, keys[2])
    missing = ["CIFAR-10 is left out: give --cifar"]
    if args.cifar or not args.quick:
        try:
            panels["cifar10"], missing = _cifar(args, n, keys[3]), []
        except datasets.DownloadError as error:
            print(error)
            missing = ["CIFAR-10 is left out: it could not be downloaded"]
    report = common.Report(args.out, ". ".join([p.source for p in panels.values()] + missing))

    figure, axes = common.panels(len(panels))
    results, rows = {}, []
    for (name, panel), ax in zip(panels.items(), axes, strict=True):
        gaps = {
            lam: np.asarray(jsc.encoder_gap(panel.dictionary, panel.x, lam)).min(0)
            for lam in panel.lams
        }
        plots.gap_curves({f"λ = {lam}": gap for lam, gap in gaps.items()}, ax=ax)
        ax.set_title(f"{panel.title}, {len(panel.x)} signals", parse_math=False)
        ax.set_ylim(top=1.2 * max(panel.lams))
        ax.legend(loc="upper left", ncols=3, fontsize="small")
        results[name] = {"signals": len(panel.x), "gaps": gaps}
        rows += [
            {
                "data": name,
                "λ": lam,
                "atoms": len(gap),
                "first s with τ* > λ/100": np.count_nonzero(gap <= lam / 100),
                "τ* at s = p/2": gap[len(gap) // 2],
            }
            for lam, gap in gaps.items()
        ]
    report.table(rows)
    report.figure("encoder_gap", figure)
    report.json(results)


def _mnist(args: argparse.Namespace, n: int, key: PRNGKeyArray) -> _Panel:
    data, source = common.images("mnist", args.data_dir)
    if args.model:
        model = jsc.load(args.model)
    else:
        count, atoms, epochs = (2048, 64, 3) if args.quick else (None, 256, None)
        x, y = jsc.normalize(data.x_train[:count])[0], data.y_train[:count]
        model = jsc.fit(x, y, atoms=atoms, lam=0.2, key=key, epochs=epochs, progress=True)
    x = jsc.normalize(data.x_test[:n])[0]
    return _Panel("(b) MNIST", source, model.dictionary, x, (0.1, 0.2, 0.3, 0.4, 0.5))


def _cifar(args: argparse.Namespace, n: int, key: PRNGKeyArray) -> _Panel:
    data, source = common.images(args.cifar or "cifar10", args.data_dir)
    label = args.cifar_label or Path(args.cifar or "CIFAR-10").name
    count, atoms, epochs = (512, 64, 1) if args.quick else (10_000, 1024, 4)
    x = jsc.normalize(data.x_train[:count])[0]
    dictionary = jsc.learn_dictionary(
        x, atoms=atoms, lam=0.02, key=key, epochs=epochs, progress=True
    )
    source = f"{args.cifar_label}, {source}" if args.cifar_label else source
    x = jsc.normalize(data.x_test[:n])[0]
    return _Panel(f"(c) {label}", source, dictionary, x, (0.05, 0.075, 0.1))


if __name__ == "__main__":
    main()
