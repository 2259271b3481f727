"""The paper's MNIST experiment: train at λ = 0.2 and 0.3, certify the test set, and attack it."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

import jsc
from experiments import common, smoothing
from jsc import plots

SETTINGS = {0.2: (20, 100, 0.007), 0.3: (35, 300, 0.025)}
"""Per λ: epochs, and Equation 7's α and β times the atoms. Chosen on held-out training images."""
RADII = np.linspace(0, 0.3, 121)
BUDGETS = RADII[::20]


def evaluate(
    model: jsc.Model, x: Array, y: np.ndarray, key: PRNGKeyArray
) -> tuple[dict[str, Any], dict[str, Any], jsc.Attack]:
    """A summary, the curves and the smallest attacks."""
    paper, dual = jsc.certify(model, x, method="paper"), jsc.certify(model, x)
    verified = jsc.verify(model, x, dual)
    smallest = jsc.minimal_attack(model, x, key=key, restarts=4)
    standing = np.stack(
        [
            ~jsc.pgd(model, x, y, budget, key=key).success
            for budget in tqdm(BUDGETS, desc="PGD", unit="radius")
        ]
    )
    radii = np.maximum(paper.radius, dual.radius)
    proven = (dual.label == y) & (BUDGETS[:, None] < radii)
    if (verified < dual.radius).any() or (smallest.norm < radii).any() or (proven > standing).any():
        raise RuntimeError("A certified radius was contradicted. Please report this as a bug.")
    ceiling = jsc.Certificate(dual.label, smallest.norm, None)
    curves = {
        "Equation 6": jsc.certified_accuracy(paper, y, RADII),
        "Dual certificate": jsc.certified_accuracy(dual, y, RADII),
        "Smallest attack": jsc.certified_accuracy(ceiling, y, RADII),
        "PGD": standing.mean(-1),
    }
    summary = {
        "accuracy": np.mean(dual.label == y),
        "non-zeros": np.mean((dual.witness.code != 0).sum(-1)),
        "coherence": jsc.coherence(model.dictionary),
        **{
            f"{name} at {RADII[i]:g}": curves[name][i]
            for name in ("Equation 6", "Dual certificate")
            for i in (20, 40, 60)
        },
        "Equation 6, mean radius": paper.radius.mean(),
        "Dual, mean radius": dual.radius.mean(),
        "Radii that verify confirms": int((verified >= dual.radius).sum()),
        "Dual, median radius": np.median(dual.radius),
        "Smallest attack, median": np.median(smallest.norm),
        "Dual / attack, median": np.median(dual.radius / smallest.norm),
    }
    return summary, curves, smallest


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    parser = common.parser(__doc__, "mnist")
    parser.add_argument("--data", default="mnist", help="a data set's name, tfds:NAME or a path")
    options = parser.parse_args(arguments)
    began, quick = time.perf_counter(), options.quick
    data, note = common.images(options.data, options.data_dir)
    train, test = (10_000, 50) if quick else (None, None)
    x_train, y_train = jsc.normalize(data.x_train[:train])[0], data.y_train[:train]
    x, y, shape = jsc.normalize(data.x_test[:test])[0], data.y_test[:test], data.x_test.shape[1:]
    del data
    if quick:
        note += f"; quick run on {len(x_train):,} and {len(x):,} of them"
    report = common.Report(options.out, note)

    figure, axes = common.panels(len(SETTINGS))
    results: dict[str, Any] = {}
    for (lam, (epochs, alpha, beta)), ax in zip(SETTINGS.items(), axes, strict=True):
        train_key, attack_key, noise_key = jax.random.split(jax.random.key(options.seed), 3)
        atoms = 128 if quick else 256
        if quick:  # in so few steps a strong penalty would leave no room for learning
            epochs, alpha, beta = 2, 10, 0.002
        epochs = max(epochs * 60_000 // len(x_train), 1)  # as many steps as on all of MNIST
        model = jsc.fit(
            x_train,
            y_train,
            atoms=atoms,
            lam=lam,
            key=train_key,
            epochs=epochs,
            loss_options={"alpha": alpha / atoms, "beta": beta / atoms},
            progress=True,
        )
        metadata = {"preprocessing": "normalize", "note": note}
        jsc.save(model, report.out / f"model-{lam}.safetensors", metadata)
        summary, curves, smallest = evaluate(model, x, y, attack_key)

        plots.certified_accuracy(RADII, {k: v for k, v in curves.items() if k != "PGD"}, ax=ax)
        ax.lines[-1].set_linestyle("--")
        ax.plot(BUDGETS, curves["PGD"], "k.", label="PGD")
        ax.legend(fontsize="small")
        ax.set_title(f"λ = {lam}, {len(x):,} images")
        report.figure(f"atoms-{lam}", plots.atoms(model.dictionary, shape=shape))
        labels = jsc.predict(model, np.stack([x[0], smallest.x[0]])).tolist()
        report.figure(
            f"attack-{lam}", plots.attack(x[0], smallest.x[0], shape=shape, labels=labels)
        )
        comparison, smoothed = smoothing.compare(model, x, y, noise_key, quick)
        report.figure(f"smoothing-{lam}", comparison)
        report.table(smoothed["methods"])
        results[str(lam)] = {"summary": summary, "curves": curves, "smoothing": smoothed}

    report.figure("certified-accuracy", figure)
    report.table(
        [
            {"": name} | {f"λ = {lam}": part["summary"][name] for lam, part in results.items()}
            for name in summary
        ]
    )
    seconds = time.perf_counter() - began
    report.json({"radii": RADII, "pgd_radii": BUDGETS, "models": results, "seconds": seconds})


if __name__ == "__main__":
    main()
