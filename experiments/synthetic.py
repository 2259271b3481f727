"""Figure 2 a and b: certified radii and attacks on separable and non-separable synthetic data."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import jsc
from experiments import common
from jsc import plots, synthetic

LAM = 0.2
RADII = np.linspace(0, 0.3, 301)


def setting(key: PRNGKeyArray) -> jsc.Model:
    """The paper's classifier: a 100 × 120 incoherent frame, a random unit ``w`` and λ = 0.2."""
    frame_key, weight_key = jax.random.split(key)
    return synthetic.random_model(weight_key, synthetic.incoherent_frame(frame_key, 100, 120), LAM)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = common.parser(__doc__, "synthetic").parse_args(argv)
    n, budgets = (40, RADII[::50]) if args.quick else (200, RADII[::10])
    model_key, *keys = jax.random.split(jax.random.key(args.seed), 4)
    model = setting(model_key)
    coherence = float(jsc.coherence(model.dictionary))
    note = f"Synthetic: {n} signals, a 100 × 120 frame with μ = {coherence:.3f}, λ = {LAM}"
    report = common.Report(args.out, note)

    figure, (left, right) = common.panels(2)
    left.set_title("(a) Separable")
    right.set_title("(b) Non-separable")
    separable = synthetic.separable(keys[0], model, n)
    non_separable = synthetic.non_separable(keys[1], model, n)
    results = {
        "separable": _panel(left, model, *separable, 1.0, budgets, keys[2]),
        "non_separable": _panel(right, model, *non_separable, 0.75, budgets, keys[2]),
    }
    report.table(
        [
            {"": name, **{data: part["summary"][name] for data, part in results.items()}}
            for name in results["separable"]["summary"]
        ]
    )
    report.figure("synthetic", figure)
    report.json({"coherence": coherence, "radii": RADII, "budgets": budgets, **results})


def _panel(
    ax: Any, model: jsc.Model, x: Array, y: Array, target: float, budgets: Any, key: PRNGKeyArray
) -> dict[str, Any]:
    certificates = {
        "Equation 6": jsc.certify(model, x, method="paper"),
        "Dual certificate": jsc.certify(model, x),
    }
    correct = np.asarray(jsc.predict(model, x) == y)
    radii = {name: np.asarray(cert.radius) for name, cert in certificates.items()}
    radii["Smallest attack"] = np.asarray(jsc.minimal_attack(model, x, key=key).norm)
    broken = [~correct, *(jsc.pgd(model, x, y, budget, key=key).success for budget in budgets[1:])]
    pgd = 1 - np.logical_or.accumulate(np.array(broken)).mean(1)  # an attack fits larger budgets

    curves = {name: jsc.certified_accuracy(cert, y, RADII) for name, cert in certificates.items()}
    plots.certified_accuracy(RADII, curves, xlabel="ℓ2 budget ν", ax=ax)
    ax.plot(budgets, pgd, "k.", label="Under PGD")
    summary = {"accuracy": correct.mean(), "target accuracy": target}
    for name, radius in radii.items():
        # The largest radius below which the target share is still classified correctly.
        summary[f"{name}: at target"] = np.sort(np.where(correct, radius, 0))[
            -round(target * len(x))
        ]
        summary[f"{name}: median"] = np.median(radius)
    summary["median dual / median Equation 6"] = (
        summary["Dual certificate: median"] / summary["Equation 6: median"]
    )
    for name, line in zip(certificates, list(ax.lines), strict=False):
        bound = summary[f"{name}: at target"]
        ax.axvline(
            bound, color=line.get_color(), linestyle=":", label=f"{target:.0%} to {bound:.3f}"
        )
    ax.legend(fontsize="small")
    return {"summary": summary, "certified_accuracy": curves, "pgd_accuracy": pgd}


if __name__ == "__main__":
    main()
