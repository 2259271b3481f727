import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jsc import rows


def scale(factor, part):
    return {"scaled": factor * part, "total": part.sum(1)}


@pytest.mark.parametrize("n", [0, 1, 4, 8, 13])
def test_chunks_cover_every_row_and_respect_the_limit(n):
    x, sizes = jnp.arange(2.0 * n).reshape(n, 2), []

    def function(factor, part):
        sizes.append(len(part))
        return scale(factor, part)

    result = rows.map_rows(function, jnp.float32(3), x, chunk=4)
    assert max(sizes) <= 4
    assert_array_equal(result["scaled"], 3 * x)
    assert_array_equal(result["total"], x.sum(1))


def test_vmap_over_rows_is_folded_into_the_batch():
    def batch_size(_, part):
        return jnp.full(len(part), len(part))

    seen = jax.vmap(lambda x: rows.map_rows(batch_size, (), x, chunk=100))(jnp.ones((5, 3)))
    assert_array_equal(seen, np.full((5, 3), 15))


def test_vmap_over_some_of_the_rows_broadcasts_the_rest():
    a, b = jnp.arange(6.0).reshape(2, 3), jnp.array([1.0, 10, 100])
    result = jax.vmap(lambda a: rows.map_rows(lambda _, ab: ab[0] * ab[1], (), (a, b), 4))(a)
    assert_array_equal(result, a * b)


def test_vmap_over_the_shared_part():
    x, factors = jnp.arange(14.0).reshape(7, 2), jnp.array([2.0, 5])
    result = jax.vmap(lambda factor: rows.map_rows(scale, factor, x, chunk=4))(factors)
    assert_array_equal(result["scaled"], factors[:, None, None] * x)


def test_result_carries_no_gradient():
    x = jnp.ones((3, 2))
    assert not jax.grad(lambda x: rows.map_rows(scale, x[0, 0], x, 4)["total"].sum())(x).any()


def test_slow_row_carries_on_in_a_smaller_batch():
    needed = np.random.default_rng(0).integers(0, 5, 1100)
    needed[[3, 700]] = 40, 200

    def step(state, needed):
        done, work = state
        return done + (done < needed), work + len(needed)

    start = (jnp.zeros(1100, int),) * 2
    done, work = rows.until_done(step, lambda s, needed: s[0] < needed, start, jnp.array(needed))
    assert_array_equal(done, needed)
    assert work[700] < 200 * 1100 / 10
