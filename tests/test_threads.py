"""Plain calls on many signals, which a CPU splits among threads."""

import jax
import numpy as np
import pytest

import jsc
from jsc import hardware, rows, threads
from tests.problems import kkt_residual, random_model, unit_rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="used on a CPU only")

MODEL = random_model(np.random.default_rng(0), 7, 9, 3, 0.1)
X = unit_rows(np.random.default_rng(1), 7 * 143, 7).reshape(7, 143, 7)


@pytest.fixture(autouse=True)
def split(monkeypatch):
    """The calls that were split. Three threads take six parts, of which the last overlaps."""
    calls, map_rows = [], threads.map_rows
    monkeypatch.setattr(hardware, "cores_each", lambda: 3)
    monkeypatch.setattr(rows, "chunk_rows", lambda width: 60)
    monkeypatch.setattr(threads, "map_rows", lambda *args: calls.append(1) or map_rows(*args))
    return calls


@pytest.mark.parametrize(("dtype", "tol"), [("f4", 1e-5), ("f8", 1e-10)])
def test_each_signal_gets_its_own_code(split, dtype, tol):
    with jax.enable_x64(dtype == "f8"):
        z = jsc.encode(MODEL.dictionary, X.astype(dtype), 0.1)
    assert split and isinstance(z, jax.Array) and z.shape == (7, 143, 9) and z.dtype == dtype
    assert kkt_residual(MODEL.dictionary, X, 0.1, z).max() <= tol


def test_a_second_call_compiles_nothing_and_leaves_the_first_result_alone(split, caplog):
    first = jsc.encode(MODEL.dictionary, X, 0.1)
    kept = np.array(first)
    before = threads._run._cache_size()
    with jax.log_compiles():
        jsc.encode(-MODEL.dictionary, X[::-1], 0.2)
    assert len(split) == 2 and not caplog.records and threads._run._cache_size() == before
    np.testing.assert_array_equal(first, kept)


def test_a_first_call_compiles_each_program_once(split, caplog):
    with caplog.at_level("DEBUG", "jax"):
        jsc.encode(jax.device_put(MODEL.dictionary[:, :5], jax.devices()[0]), X, 0.1)
    finished = [message for message in caplog.messages if "Finished XLA compilation" in message]
    assert [sum(name in message for message in finished) for name in ("share", "_run")] == [1, 1]


def test_errors_name_the_row_of_the_whole_batch(split):
    x = X.reshape(-1, 7).copy()
    x[900] = np.nan
    with pytest.raises(ValueError, match="row 900"):
        jsc.encode(MODEL.dictionary, x, 0.1)
    assert split


def test_transformations_see_the_call_whole(split):
    jax.eval_shape(lambda: jsc.encode(MODEL.dictionary, X, 0.1))
    jax.eval_shape(jax.grad(lambda lam: jsc.encode(MODEL.dictionary, X, lam).sum()), 0.1)
    assert not split


def test_witnesses_stay_with_their_signals(split):
    certificate = jsc.certify(MODEL, X)
    assert split and np.median(certificate.radius) > 0
    np.testing.assert_array_equal(certificate.label, jsc.predict(MODEL, X))
    assert (jsc.verify(MODEL, X, certificate) >= certificate.radius).all()


def test_attacks_stay_with_their_signals_and_budgets(split):
    y, radius = jsc.predict(MODEL, X), np.linspace(0.01, 0.5, 1001, dtype="f4").reshape(7, 143)
    split.clear()
    attack = jsc.pgd(MODEL, X, y, radius, key=jax.random.key(0))
    assert split and 0.2 < attack.success.mean() < 1
    assert (np.linalg.norm(attack.x - X, axis=-1) <= radius * (1 + 1e-5)).all()
    np.testing.assert_array_equal(jsc.predict(MODEL, attack.x) != y, attack.success)
