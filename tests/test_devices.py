"""Many devices and other back ends. JAX fixes its devices at start-up, hence the subprocesses."""

import functools
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.extend import core

import jsc
from tests import sharded
from tests.problems import random_model, unit_rows

MODEL = random_model(np.random.default_rng(0), 12, 16, 3, 0.1)
X = unit_rows(np.random.default_rng(1), 8, 12)
Y, KEY = np.arange(8) % 3, jax.random.key(0)
FUNCTIONS = {
    "encode": lambda model, x: jsc.encode(model.dictionary, x, model.lam),
    "head start": lambda model, x: jsc.encode(model.dictionary, x.repeat(64, 0), model.lam),
    "sketch": lambda model, x: jsc.encode(
        model.dictionary.repeat(32, 0).repeat(32, 1), x.repeat(64, 0).repeat(32, 1), model.lam
    ),
    "encoder_gap": lambda model, x: jsc.encoder_gap(model.dictionary, x, model.lam),
    "certify": jsc.certify,
    "paper": functools.partial(jsc.certify, method="paper"),
    "pgd": lambda model, x: jsc.pgd(model, x, Y, 0.1, key=KEY),
    "minimal_attack": functools.partial(jsc.minimal_attack, key=KEY),
    "smooth": functools.partial(jsc.smooth, sigma=0.1, key=KEY),
    "loss": jax.grad(lambda model, x: jsc.training.loss(model, x, Y)),
    "certified_loss": jax.grad(lambda model, x: jsc.training.certified_loss(model, x, Y, 0.1)),
}


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from products(inner)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_lowers_for_accelerators_in_full_float32(name, without_kernels):
    function = jax.jit(FUNCTIONS[name])
    with jax.default_matmul_precision("bfloat16"):
        found = list(products(function.trace(MODEL, X).jaxpr.jaxpr))
        text = jax.export.export(function, platforms=("cuda", "tpu"))(MODEL, X).mlir_module()
    assert found
    assert all(set(p.params["precision"]) == {jax.lax.Precision.HIGHEST} for p in found)
    # test_head_start.py shows that no result rests on these.
    rough = any(p.invars[0].aval.dtype == "bfloat16" for p in found)
    assert rough == (name in ("head start", "sketch", "smooth"))
    assert "f64" not in text.split("#loc")[0] and "xf64>" not in text


@functools.cache
def on_one_device():
    with jax.default_matmul_precision("highest"):
        return {name: run(sharded.X) for name, run in sharded.RUNS.items()}


def check_workers(path, *commands):
    if jax.default_backend() != "cpu":
        pytest.skip("The devices are simulated CPUs: set JAX_PLATFORMS=cpu.")
    root = os.path.dirname(os.path.dirname(__file__))
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharded", path, *command],
            cwd=root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    try:
        for worker in workers:
            output, _ = worker.communicate(timeout=400)
            assert worker.returncode == 0, output
    finally:
        for worker in workers:
            worker.kill()
    with np.load(path) as found:
        for name, expected in on_one_device().items():
            np.testing.assert_allclose(found[name], expected, atol=1e-3, err_msg=name)


def test_four_devices_agree_with_one(tmp_path):
    check_workers(tmp_path / "found.npz", [])


def test_two_processes_agree_with_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    check_workers(tmp_path / "found.npz", [address, "0"], [address, "1"])
