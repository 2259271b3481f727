"""Measurements that need a process of their own. That process imports no peer."""

import functools
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jsc
from benchmarks.measure import Row, compiled, plain, race, timed


def run(function: Callable[..., Row], *args: Any) -> Row:
    """``function(*args)`` where nothing is compiled yet.

    A child of the fork server, unlike a spawned one, does not inherit its parent's peak memory.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *jax.device_get(args)).result()


def first_call(dictionary: np.ndarray, x: np.ndarray, lam: float) -> Row:
    """The first and second plain calls of `jsc.encode`."""
    call = functools.partial(jsc.encode, jax.device_put(dictionary), jax.device_put(x), lam)
    first, second = timed(call)[0], timed(call)[0]
    return {
        "signals": len(x),
        "first call (s)": first,
        "second call (s)": second,
        "compilation (s)": first - second,
        "peak MB": _peak_megabytes(),
    }


def per_core(cores: int, dictionary: np.ndarray, x: np.ndarray, lam: float) -> Row:
    """`jsc.encode` with the signals split over one CPU device per core."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", cores)
    mesh = jax.make_mesh((cores,), ("rows",), (AxisType.Auto,))
    atoms = jax.device_put(dictionary, NamedSharding(mesh, PartitionSpec()))
    split = jax.device_put(x[: len(x) // cores * cores], NamedSharding(mesh, PartitionSpec("rows")))
    timed(call := functools.partial(jsc.encode, atoms, split, lam))
    return {"a device per core": len(split) / race(call, budget=1)[0][0]}


def certify(model: jsc.Model, x: np.ndarray, jitted: bool) -> Row:
    """`jsc.certify` with its witness, and `jsc.encode`."""
    make = compiled if jitted else plain
    start, call = timed(lambda: make(jsc.certify, model, x))
    ((encoding, _),) = race(make(jsc.encode, model.dictionary, x, model.lam), budget=0.7)
    ((certifying, certificate),) = race(call, budget=1)
    return {
        "signals": len(x),
        "encode (s)": encoding,
        "certify (s)": certifying,
        "ratio": certifying / encoding,
        "median radius": float(np.median(certificate.radius)),
        "compilation (s)": start if jitted else start - certifying,
        "peak MB": _peak_megabytes(),
    }


def _peak_megabytes() -> float:
    """The most memory that this process has held on the host."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
