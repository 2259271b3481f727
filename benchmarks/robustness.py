"""The suites that measure certificates and attacks."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jsc
from benchmarks import fresh, peers
from benchmarks.measure import Row, compiled, race
from benchmarks.structured import structured
from benchmarks.workloads import Workloads, unit_atoms

_RADIUS, _STEPS = 0.15, 25


def certify(workloads: Workloads) -> Iterator[Row]:
    """jsc.certify against jsc.encode on MNIST, each row in a new process."""
    x = workloads.mnist.x_test[: workloads.size(10_000)]
    for name in "supervised", "unsupervised":
        model = getattr(workloads, name)
        yield {"model": name, "call": "jit"} | fresh.run(fresh.certify, model, x, True)
        row = {"model": name, "call": "plain"} | fresh.run(fresh.certify, model, x, False)
        first = x[:500]
        smallest = jsc.minimal_attack(model, first, key=workloads.key).norm
        yield row | {
            "first 500: median radius": float(np.median(jsc.certify(model, first).radius)),
            "first 500: median attack": float(np.median(smallest)),
        }


def classes(workloads: Workloads) -> Iterator[Row]:
    """jsc.certify with 10 and 100 random classes, on both MNIST dictionaries."""
    x, counts = workloads.mnist.x_test[: workloads.size(2000)], (10, 100)
    for name in "supervised", "unsupervised":
        model = getattr(workloads, name)
        weights = jax.random.normal(workloads.key, (len(model.weights), 100))
        models = (model.replace(weights=weights[:, :k], bias=jnp.zeros(k)) for k in counts)
        results = race(*(compiled(jsc.certify, model, x) for model in models), budget=2)
        for count, (seconds, _) in zip(counts, results, strict=True):
            yield {
                "dictionary": name,
                "classes": count,
                "signals": len(x),
                "time (s)": seconds,
                "ratio": seconds / results[0][0],
            }


def rounding(workloads: Workloads) -> Iterator[Row]:
    """Radii in float32 beside those in float64, with 10 random classes."""
    rng = np.random.default_rng(workloads.seed)
    long_codes = (workload for workload in structured(workloads) if "Haar" in workload.name)
    for workload in itertools.chain(workloads, long_codes):
        name, dictionary, x, lam = workload.first(1000)
        atoms, directions = jnp.asarray(dictionary), unit_atoms(rng.normal(size=(x.shape[1], 10)))
        model = jsc.Model(atoms, atoms.T @ directions, jnp.zeros(10), lam)
        certificate = jsc.certify(model, x)
        single = np.asarray(certificate.radius)
        with jax.enable_x64(True):
            double = np.asarray(jsc.certify(model, x.astype(np.float64), witness=False).radius)
        yield {
            "workload": name,
            "λ": lam,
            "non-zeros": np.count_nonzero(certificate.witness.code) / len(x),
            "median radius": float(np.median(double)),
            "median in float32": float(np.median(single)),
            "largest radius lost": double[single == 0].max(initial=0),
        }


def attack(workloads: Workloads) -> Iterator[Row]:
    """ℓ2 PGD on the supervised model at radius 0.15. Foolbox has one start of 25 steps."""
    model, n = workloads.supervised, workloads.size(1000)
    x, y = jnp.asarray(workloads.mnist.x_test[:n]), jnp.asarray(workloads.mnist.y_test[:n])
    pgd = functools.partial(jsc.pgd, model, x, y, _RADIUS, key=workloads.key)
    calls = {
        "jsc, defaults": lambda: pgd().x,
        "jsc, one run of 25 steps": lambda: pgd(steps=_STEPS, restarts=1).x,
    }
    if peers.installed("foolbox"):
        calls["Foolbox"] = _foolbox(model, x, y)
    for call in calls.values():
        call()
    results = race(*calls.values(), budget=2)
    for name, (seconds, found) in zip(calls, results, strict=True):
        inside = np.linalg.norm(found - x, axis=1) <= _RADIUS * (1 + 1e-5)
        yield {
            "attack": name,
            "signals": len(x),
            "time (s)": seconds,
            "over jsc's defaults": seconds / results[0][0],
            "success rate": float(np.mean(inside & (jsc.predict(model, found) != y))),
        }
    if "Foolbox" not in calls:
        yield {"attack": "Foolbox", "note": "absent"}


def _foolbox(model: jsc.Model, x: jax.Array, y: jax.Array) -> Callable[[], jax.Array]:
    """Foolbox's PGD on jsc's compiled scores, with the paper's step of a third of the radius."""
    import foolbox

    wrapped = foolbox.JAXModel(functools.partial(jax.jit(jsc.scores), model), bounds=(-2, 2))
    pgd = foolbox.attacks.L2PGD(rel_stepsize=1 / 3, steps=_STEPS)
    return lambda: pgd.run(wrapped, x, y, epsilon=_RADIUS)
