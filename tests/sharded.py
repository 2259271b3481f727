"""Save results on sharded signals: `python -m tests.sharded FILE [ADDRESS PROCESS]`."""

import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jsc
from jsc import kernels, rows
from jsc.devices import gathered
from jsc.encoder import derivative, estimates, shortlist
from tests.problems import random_model, unit_columns, unit_rows

RNG = np.random.default_rng(0)
MODEL, X, Y = random_model(RNG, 12, 16, 3, 0.1), unit_rows(RNG, 32, 12), np.arange(32) % 3
BASIS = np.linalg.qr(unit_columns(RNG, 64, 64))[0]  # with it, codes are short enough for shortlists
FIT = {"atoms": 6, "lam": 0.1, "radius": 0.1, "epochs": 2, "batch_size": 16}
RUNS = {
    "encode": jax.jit(lambda x: jsc.encode(BASIS, x @ BASIS[:, :12].T, 0.4)),
    "gradient": jax.jit(
        lambda x: jax.grad(lambda d: (jsc.encode(d, x, 0.1) ** 2).sum())(MODEL.dictionary)
    ),
    "certify": lambda x: jsc.certify(MODEL, x).radius,
    "pgd": lambda x: jsc.pgd(MODEL, x, jsc.predict(MODEL, x), 0.05, key=jax.random.key(0)).success,
    "fit": lambda x: (
        jsc.fit(x, Y, optimizer=optax.sgd(0.01), key=jax.random.key(0), **FIT).dictionary
    ),
}


def main(path, address=None, process=None):
    """One process has an explicit mesh, and two share an automatic one.

    After the gradient, the two take the solver path of accelerators.
    """
    jax.config.update("jax_num_cpu_devices", 2 if address else 4)
    if address:
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    rows.chunk_rows, derivative._LEAST_CHUNK = lambda width: 24, 3  # several chunks on each device
    shortlist.suits = lambda problem, signals, _: problem.atoms == len(BASIS) and signals >= 8
    estimates.kind = lambda: estimates.Sparse if address else estimates.Dense
    estimates._MOST_SHARE = 1
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto if address else AxisType.Explicit,))
    split = NamedSharding(mesh, PartitionSpec("rows"))
    x = jax.make_array_from_callback(X.shape, split, lambda index: X[index])
    program = RUNS["encode"].lower(x).compile().as_text()
    assert "all-gather" not in program and "all-reduce" not in program
    found = {}
    for name, run in RUNS.items():
        result = run(x)
        assert len(result.sharding.device_set) == 4, name
        assert name in ("fit", "gradient") or not result.is_fully_replicated, name
        found[name] = gathered(result)
        if address and name == "gradient":
            kernels.available = lambda: False
    if jax.process_index() == 0:
        np.savez(path, **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
