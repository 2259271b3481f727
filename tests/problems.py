"""Seeded problems, and oracles in float64 NumPy that share nothing with the library."""

import numpy as np

import jsc


def unit_columns(rng, d, p):
    """A random ``(d, p)`` dictionary with unit atoms, in float32."""
    return np.ascontiguousarray(unit_rows(rng, p, d).T)


def unit_rows(rng, n, d):
    """``n`` random unit signals, in float32."""
    x = rng.normal(size=(n, d))
    return (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32)


def random_model(rng, d, p, classes, lam, **fields):
    """A model with unit atoms and a small bias. ``fields`` replace any of its parts."""
    weights = rng.normal(size=(p, classes)).astype(np.float32)
    bias = (0.05 * rng.normal(size=classes)).astype(np.float32)
    return jsc.Model(unit_columns(rng, d, p), weights, bias, lam).replace(**fields)


def kkt_residual(dictionary, x, lam, z, *, positive=False, l2=0.0):
    """The largest violation of the Lasso's optimality conditions, per signal."""
    dictionary, x, lam, z = (np.asarray(a, np.float64) for a in (dictionary, x, lam, z))
    c = (x - z @ dictionary.T) @ dictionary - l2 * z
    inactive = np.maximum((c if positive else np.abs(c)) - lam, 0)
    violation = np.where(z == 0, inactive, np.abs(c - lam * np.sign(z)))
    return np.where(positive & (z < 0), np.inf, violation).max(-1)


def central_difference(function, point, direction, step=1e-5):
    """The derivative of ``function`` at ``point`` along ``direction``."""
    ahead, behind = function(point + step * direction), function(point - step * direction)
    return (np.asarray(ahead) - np.asarray(behind)) / (2 * step)
