"""Print a summary, and write per-sample results and a plot."""

import csv
import decimal
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

import jsc
from jsc import files, plots
from jsc.cli.evaluation import Attacked, Certified, Labels
from jsc.cli.selection import Selection
from jsc.extras import require


def one_line(text: str) -> str:
    """``text`` on one line, with anything that a terminal would act on spelled out."""
    text = " ".join(text.split())
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(name: str, text: str) -> None:
    """Print one line of the summary."""
    print(f"{name + ':':<16}{one_line(text)}", flush=True)


def rounded(value: float, rounding: str, digits: int = 6) -> float | None:
    """``value`` to a few significant digits, rounded in one direction. None if infinite."""
    if math.isinf(value):
        return None
    return float(decimal.Context(digits, rounding).create_decimal_from_float(float(value)))


def radius_down(radius: float, digits: int = 6) -> float | None:
    """A radius as it is shown: never rounded up, and finite."""
    return rounded(min(float(radius), 1e300), decimal.ROUND_FLOOR, digits)


class Report(NamedTuple):
    """What a command found. Radii are only ever rounded down, and attacks' distances up.

    Attributes:
        data: The samples.
        y: Their labels, as places in ``classes``.
        classes: The model's class names.
        certified: The certificates.
        attacked: The attacks, if any ran.
        budget: The distance beyond which the attack did not look.
    """

    data: Selection
    y: Labels
    classes: list[Any]
    certified: Certified
    attacked: Attacked | None = None
    budget: float | None = None

    def accuracies(self, radii: Any) -> dict[str, Float[np.ndarray, " r"]]:
        """The share that is certified and, with attacks, the share that withstood them."""
        bounds = {"certified": self.certified}
        if self.attacked:
            bounds["attacked"] = self.certified._replace(radius=self.attacked.distance)
        return {
            name: np.asarray(jsc.certified_accuracy(bound, self.y, np.asarray(radii, float)))
            for name, bound in bounds.items()
        }

    def round_radii(self) -> list[float]:
        """About six round radii that span the results, or three up to the budget."""
        if self.budget:
            return [self.budget * share for share in (0.25, 0.5, 1)]
        radii = np.asarray(self.certified.radius)
        if self.attacked:
            radii = np.concatenate([radii, self.attacked.distance])
        radii = radii[(radii > 0) & np.isfinite(radii)]
        if not len(radii):
            return [0.0]
        top = np.quantile(radii, 0.95)
        power = math.floor(math.log10(top / 8))
        step = next(step for step in (1, 2, 5, 10) if 8 * step * 10.0**power >= top)
        multiples = (float(f"{k * step}e{power}") for k in itertools.count(1))
        return list(itertools.takewhile(lambda radius: radius <= top, multiples))

    def summary(self, radii: list[float]) -> dict[str, Any]:
        """Clean accuracy, the median radius (0 for a wrong label) and accuracy at each radius."""
        n, correct = len(self.y), self.certified.label == self.y
        radius = np.where(correct, self.certified.radius, 0)
        result = {
            "samples": n,
            "clean_accuracy": float(correct.mean()),
            "median_radius": radius_down(np.quantile(radius, 0.5, method="lower"), 4),
            "radii": radii,
        }
        for name, shares in self.accuracies(radii).items():
            result[f"{name}_accuracy"] = [round(share * n) / n for share in shares.tolist()]
        return result

    def print(self, radii: list[float]) -> None:
        """Print the summary."""
        summary, x = self.summary(radii), self.data.x
        say("Evaluated on", self.data.description)
        if (unknown := self.y == len(self.classes)).any():
            labels = np.unique(self.data.y[unknown])[:5].tolist()
            say("Unknown labels", f"{unknown.sum():,} samples, counted as errors, such as {labels}")
        if abstained := (self.certified.label == jsc.ABSTAIN).sum():
            say("No prediction", f"{abstained:,} samples, counted as errors")
        say("Clean accuracy", _percent(summary["clean_accuracy"]))
        say("Radii", f"ℓ2, in the data's units (its values run from {x.min():g} to {x.max():g})")
        say("Median radius", f"{summary['median_radius']:g}")
        columns = {
            "radius": [repr(radius).removesuffix(".0") for radius in radii],
            "certified accuracy": [_percent(share) for share in summary["certified_accuracy"]],
        }
        if self.attacked:
            columns["accuracy under attack"] = [_percent(s) for s in summary["attacked_accuracy"]]
        print()
        for cells in [columns, *zip(*columns.values(), strict=True)]:
            print("".join(c.rjust(len(name) + 4) for c, name in zip(cells, columns, strict=True)))
        print()

    def columns(self) -> dict[str, list[Any]]:
        """The per-sample results."""
        names: dict[int, Any] = dict(enumerate(self.classes))
        columns = {
            "index": self.data.rows.tolist(),
            "label": self.data.y.tolist(),
            "predicted": [names.get(i) for i in self.certified.label.tolist()],
            "correct": (self.certified.label == self.y).tolist(),
            "raw_radius": [radius_down(radius) for radius in self.certified.radius],
            "signal_radius": [radius_down(radius) for radius in self.certified.signal_radius],
        }
        if self.attacked:
            distances = [rounded(d, decimal.ROUND_CEILING) for d in self.attacked.distance]
            columns["attack_distance"] = distances
            columns["attack_label"] = [names.get(i) for i in self.attacked.label.tolist()]
        return columns

    def write(self, path: Path, radii: list[float]) -> None:
        """Write the per-sample results as CSV, or as JSON with the summary."""
        columns = self.columns()
        rows = list(zip(*columns.values(), strict=True))
        with files.replacing(path) as scratch, scratch.open("w", -1, "utf-8", newline="") as file:
            if path.suffix.lower() == ".csv":
                csv.writer(file).writerows([columns, *(map(_cell, row) for row in rows)])
            else:
                samples = [dict(zip(columns, row, strict=True)) for row in rows]
                content = {"summary": self.summary(radii), "samples": samples}
                json.dump(content, file, indent=1, ensure_ascii=False)

    def plot(self, path: Path, radii: list[float]) -> None:
        """Plot accuracy against radius."""
        grid = np.linspace(0, self.budget or 1.2 * max(*radii, *self.round_radii()) or 1, 300)
        names = {"certified": "certified", "attacked": "under attack"}
        curves = {names[name]: shares for name, shares in self.accuracies(grid).items()}
        figure = require("matplotlib.figure", "plots").Figure((6, 4.2), layout="constrained")
        xlabel = "ℓ2 radius, in the data's units"
        plots.certified_accuracy(grid, curves, xlabel=xlabel, ax=figure.subplots())
        with files.replacing(path) as scratch:
            figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=150)


def _percent(share: float) -> str:
    """Rounded down, so that 100.00% means every sample."""
    return f"{math.floor(round(share * 1e4, 6)) / 100:.2f}%"


def _cell(value: Any) -> Any:
    """Quote a label that a spreadsheet would run as a formula."""
    risky = isinstance(value, str) and re.match(r"(?![+-]\d+\Z)(\s*[=+@-]|[\t\r])", value)
    return f"'{value}" if risky else value
