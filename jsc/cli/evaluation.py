"""Certify and attack samples, in their own units."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from tqdm.auto import tqdm

import jsc
from jsc.cli.preprocessing import Lengths, Preprocessing, Samples
from jsc.cli.record import Record
from jsc.rows import take

Labels = Int[np.ndarray, " n"]


class Certified(NamedTuple):
    """Predictions, with their radii in the samples' units and in the signals'."""

    label: Labels
    radius: Lengths
    signal_radius: Lengths


class Attacked(NamedTuple):
    """Changed samples, their labels, and how far they moved: infinite if the attack failed."""

    x: Float[np.ndarray, "n ..."]
    label: Labels
    distance: Lengths


def certify(
    record: Record, samples: Samples, method: Literal["dual", "paper"], progress: bool
) -> Certified:
    """Certify every sample."""
    signals = record.preprocessing.apply(samples)

    def run(rows: Labels) -> tuple[Any, Any]:
        certificate = jsc.certify(record.model, signals.x[rows], method=method, witness=False)
        return certificate.label, certificate.radius

    label, radius = _in_batches(run, len(samples), 1000, "certifying", progress)
    return Certified(label, record.preprocessing.raw_radius(radius, signals), radius)


def attack(
    record: Record,
    samples: Samples,
    predicted: Labels,
    *,
    budgets: list[float],
    steps: int | None,
    key: PRNGKeyArray,
    progress: bool,
) -> Attacked:
    """Try to change each prediction: by as little as possible, or by PGD at each of ``budgets``."""
    # Images are attacked in their own pixels, brought to a typical norm of 1.
    pixels = record.preprocessing.kind == "normalize"
    space = Preprocessing.choose(samples, "scale") if pixels else record.preprocessing
    start = space.apply(samples)
    options = {"steps": steps} if steps else {}

    @jax.jit
    def search(model: jsc.Model, x: Array, y: Array, budget: Array, key: Array) -> jsc.Attack:
        def through_normalize(x: Array) -> Array:
            return jsc.scores(model, jsc.normalize(x)[0])

        target: Any = through_normalize if pixels else model
        if not budgets:
            return jsc.minimal_attack(target, x, key=key, **options)
        return jsc.pgd(target, x, y, budget, key=key, **options)

    def attempt(rows: Labels, radius: float) -> Attacked:
        # Leave room for rounding, so that the distance as reported is within the budget.
        budget = np.maximum(radius * (1 - 1e-4) - start.error[rows], 0) / space.scale
        y, clean = predicted[rows], samples[rows].reshape(len(rows), -1)
        found = search(record.model, start.x[rows], y, budget, jax.random.fold_in(key, rows[0]))
        moved = np.asarray(found.x, np.float64) * space.scale
        label = np.asarray(jsc.predict(record.model, record.preprocessing.apply(moved).x))
        success = np.asarray(found.success) & (label != y) & (y != jsc.ABSTAIN)
        return Attacked(
            np.where(success[:, None], moved, clean),
            np.where(success, label, y),
            np.where(success, np.linalg.norm(moved - clean, axis=1), np.inf),
        )

    def run(rows: Labels) -> Attacked:
        attempts = [attempt(rows, radius) for radius in budgets or [math.inf]]
        nearest = np.argmin([found.distance for found in attempts], 0), np.arange(len(rows))
        return take(jax.tree.map(lambda *parts: np.stack(parts), *attempts), nearest)

    result = _in_batches(run, len(samples), 100, "attacking", progress)
    return result._replace(x=result.x.reshape(samples.shape))


def _in_batches(run: Callable[[Labels], Any], n: int, most: int, name: str, progress: bool) -> Any:
    """Join the results of ``run`` on row numbers. Batches are of one size, so it compiles once."""
    count = math.ceil(n / most)
    results = []
    with tqdm(total=n, desc=name, unit="sample", disable=not progress) as bar:
        for rows in np.resize(np.arange(n), (count, math.ceil(n / count))):
            results.append(jax.device_get(run(rows)))
            bar.update(min(len(rows), n - bar.n))
    return take(jax.tree.map(lambda *parts: np.concatenate(parts), *results), slice(n))
