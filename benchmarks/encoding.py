"""The suites that time the encoder."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jsc
from benchmarks import fresh, measure, peers
from benchmarks.accuracy import TOLERANCE, dense, kkt_residual
from benchmarks.measure import Row, compiled, plain, race, timed
from benchmarks.structured import structured
from benchmarks.workloads import Workload, Workloads

_PILOT = 16
_PEER_SECONDS = 0.8


def encode(workloads: Workloads) -> Iterator[Row]:
    """Plain jsc.encode beside each peer. Slow peers get fewer signals."""
    for workload in workloads:
        rows = _beside_spams(workload, gram=True)
        yield from rows
        for peer in peers.slow_peers():
            row = {"workload": workload.name, "solver": peer.name}
            if peers.installed(peer.module):
                yield row | _result(workload, *_time_peer(peer, workload), rows[0]["signals/s"])
            else:
                yield row | {"note": "absent"}


def batches(workloads: Workloads) -> Iterator[Row]:
    """Small batches. Both solvers start from the dictionary in every call."""
    for workload in workloads:
        for n in 1, 128, 1000:
            yield from _beside_spams(workload.first(n), budget=0.6)


def gpu(workloads: Workloads) -> Iterator[Row]:
    """On a GPU: from one signal to ten copies of all, beside SPAMS on the CPU and PyTorch."""
    for workload in workloads if jax.default_backend() == "gpu" else ():
        tenfold = workload._replace(x=np.tile(workload.x, (10, 1)))
        for batch in workload.first(1), workload.first(128), workload, tenfold:
            more: dict[str, Callable] = {}
            if batch is workload:
                more["jsc, jit"] = compiled(jsc.encode, *batch[1:])
            if peers.installed("torch"):
                more["PyTorch FISTA"] = peers.torch_fista(batch)
            yield from _beside_spams(batch, budget=0.15, more=more)
        if not peers.installed("torch"):
            yield {"workload": workload.name, "solver": "PyTorch FISTA", "note": "absent"}


def others(workloads: Workloads) -> Iterator[Row]:
    """Dictionaries and values of λ outside the five workloads."""
    for workload in itertools.chain(workloads.others(), structured(workloads)):
        d, p = workload.dictionary.shape
        name = f"{workload.name}, {d} × {p}, λ = {workload.lam:.3g}"
        yield from _beside_spams(workload._replace(name=name), budget=0.2)


def gradient(workloads: Workloads) -> Iterator[Row]:
    """The value of a loss on the codes, and the value with its gradient in the dictionary."""

    def loss(dictionary: jax.Array, x: jax.Array, lam: float) -> jax.Array:
        return (jsc.encode(dictionary, x, lam) ** 2).sum()

    for name, dictionary, x, lam in map(_shortened, workloads):
        calls = (compiled(f, dictionary, x, lam) for f in (loss, jax.value_and_grad(loss)))
        (value, _), (both, _) = race(*calls)
        yield {
            "workload": name,
            "signals": len(x),
            "value (s)": value,
            "with gradient (s)": both,
            "ratio": both / value,
        }


def vmap(workloads: Workloads) -> Iterator[Row]:
    """jit(vmap(f)) over single signals, against jit(f) on the batch."""

    def compare(name: str, label: str, function: Callable, shared: Any, x: np.ndarray) -> Row:
        calls = (compiled(f, shared, x) for f in (function, jax.vmap(function, (None, 0))))
        (batched, expected), (mapped, found) = race(*calls, budget=0.2)
        return {
            "workload": name,
            "function": label,
            "signals": len(x),
            "batched (s)": batched,
            "vmap (s)": mapped,
            "ratio": mapped / batched,
            "largest difference": float(jnp.abs(found - expected).max()),
        }

    for name, dictionary, x, lam in map(_shortened, workloads):
        yield compare(name, "encode", functools.partial(jsc.encode, lam=lam), dictionary, x)
        if name == "supervised":
            gap = functools.partial(jsc.encoder_gap, lam=lam)
            yield compare(name, "encoder_gap", gap, dictionary, x)
            model = workloads.supervised
            yield compare(name, "certify", lambda m, x: jsc.certify(m, x).radius, model, x)


def scaling(workloads: Workloads) -> Iterator[Row]:
    """Ten times the signals, under jit. Working memory is XLA's plan, less input and output."""
    for name, dictionary, x, lam in workloads:
        if name in ("supervised", "patches"):
            x = x[:5000]
            sizes = x, np.tile(x, (10, 1))
            small, large, *eager = (
                make(jsc.encode, dictionary, a, lam) for make in (compiled, plain) for a in sizes
            )
            products = (compiled(jnp.matmul, a, dictionary) for a in sizes)
            # The best of two long calls would be set against the best of many short ones.
            times = race(
                small, large, *eager, *products, budget=0.5 if workloads.quick else 3, turns=10
            )
            once, tenfold, few, many, short, long = (seconds for seconds, _ in times)
            yield {
                "workload": name,
                "signals": len(x),
                "time (s)": once,
                "tenfold time (s)": tenfold,
                "ratio": tenfold / once,
                "ratio of plain calls": many / few,
                "ratio of x @ D": long / short,
                "working MB": measure.working_megabytes(small),
                "tenfold working MB": measure.working_megabytes(large),
            }


def first_call(workloads: Workloads) -> Iterator[Row]:
    """jsc.encode in a new process. Peak memory is the whole process's, on the host."""
    for name, *problem in map(_shortened, workloads):
        yield {"workload": name} | fresh.run(fresh.first_call, *problem)


def cores(workloads: Workloads) -> Iterator[Row]:
    """Signals per second: plain, under jit, sharded over a CPU device per core, and for x @ D."""
    for name, dictionary, x, lam in workloads:
        calls = (make(jsc.encode, dictionary, x, lam) for make in (plain, compiled))
        times = race(*calls, compiled(jnp.matmul, x, dictionary), budget=1)
        eager, jitted, product = (len(x) / seconds for seconds, _ in times)
        sharded = fresh.run(fresh.per_core, peers.CORES, dictionary, x, lam)
        yield {"workload": name, "plain": eager, "jit": jitted, **sharded, "x @ D alone": product}


def _shortened(workload: Workload) -> Workload:
    """Fewer signals for large dictionaries, in suites that compare jsc with itself."""
    return workload.first(2**31 // workload.dictionary.size)


def _beside_spams(
    workload: Workload,
    gram: bool = False,
    budget: float = 1.0,
    more: dict[str, Callable] | None = None,
) -> list[Row]:
    encode = functools.partial(jsc.encode, lam=workload.lam)
    calls: dict[str, Callable] = {"jsc": plain(encode, workload.dictionary, workload.x)}
    rivals = {"SPAMS": peers.spams_lasso} | ({"SPAMS, Gram": peers.spams_gram} if gram else {})
    if peers.installed("spams"):
        x = np.array(workload.x)
        calls |= {name: functools.partial(make(workload), x) for name, make in rivals.items()}
    calls |= more or {}
    results = dict(zip(calls, race(*calls.values(), budget=budget), strict=True))
    ours = len(workload.x) / results["jsc"][0]
    return [
        {"workload": workload.name, "solver": name}
        | (_result(workload, *results[name], ours) if name in results else {"note": "absent"})
        for name in ("jsc", *rivals, *(more or {}))
    ]


def _time_peer(peer: peers.Peer, workload: Workload) -> tuple[float, Any]:
    """Add signals until a call takes long enough, tightening the setting when it is inaccurate."""
    n, (solve, *tighter) = min(_PILOT, len(workload.x)), peer.settings(workload)
    while True:
        call = peer.prepare(solve, workload.x[:n])
        seconds, codes = timed(call)
        if tighter and not kkt_residual(workload, codes) <= TOLERANCE:
            solve, *tighter = tighter
        elif seconds > 2:
            return seconds, codes
        elif seconds > _PEER_SECONDS or n == len(workload.x):
            return min(seconds, race(call)[0][0]), codes
        else:
            n = min(n << int(np.log2(3 * _PEER_SECONDS / seconds)), len(workload.x))


def _result(workload: Workload, seconds: float, codes: Any, ours: float) -> Row:
    z = dense(codes)
    residual = kkt_residual(workload, z)
    return {
        "signals": len(z),
        "signals/s": len(z) / seconds,
        "jsc's speed-up": ours * seconds / len(z),
        "non-zeros": np.count_nonzero(z) / len(z),
        "KKT residual": residual,
        "note": "" if residual <= TOLERANCE else "above the tolerance",
    }
