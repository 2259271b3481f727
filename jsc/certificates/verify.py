"""An independent check of the dual certificate: float64 NumPy, and no solver."""

from typing import Any

import numpy as np
from jaxtyping import Float

Rows = Float[np.ndarray, "n ..."]


def verify(model: Any, x: Any, certificate: Any) -> Float[np.ndarray, "*batch"]:
    """The radius that each signal's witness proves for ``certificate.label``.

    It ignores ``certificate.radius``, which is confirmed wherever this result is at least as
    large. A witness that is damaged, or belongs to another signal or model, gives a smaller
    radius or 0.
    """
    witness = getattr(certificate, "witness", None)
    if witness is None:
        raise ValueError("verify needs a witness: call certify with method='dual', witness=True.")
    parts = (model.dictionary, model.weights, model.bias, model.lam, model.l2)
    D, W, b, lam, l2 = (np.asarray(part, np.float64) for part in parts)
    if not all(np.isfinite(part).all() for part in (D, W, b, lam, l2)) or lam.min() <= 0 or l2 < 0:
        raise ValueError("The model must be finite, with lam positive and l2 not negative.")
    x, label = np.asarray(x), np.asarray(certificate.label)
    (d, p), K = D.shape, len(b)
    arrays, tails = (x, label, *witness), [(d,), (), (p,), (d,), (K, p), (K,)]
    if [np.shape(a) for a in arrays] != [label.shape + tail for tail in tails]:
        raise ValueError(
            f"The certificate, for signals {witness.residual.shape} and {witness.tilt.shape[-1]} "
            f"classes, does not fit x {x.shape}, a dictionary {D.shape} and {K} classes."
        )
    flat = [np.asarray(a).reshape(label.size, *tail) for a, tail in zip(arrays, tails, strict=True)]
    radius, chunk = np.zeros(label.size), max(2**20 // (K * (d + p)), 1)
    for start in range(0, label.size, chunk):
        block = [a[start : start + chunk].astype(np.float64) for a in flat]
        with np.errstate(all="ignore"):
            radius[start : start + chunk] = _radius((D, W, b, lam, l2), model.positive, *block)
    if not np.isfinite(x).all():
        rows = np.flatnonzero(~np.isfinite(flat[0]).all(-1))
        raise ValueError(f"x holds NaN or infinity in row {rows[0]}.")
    return radius.reshape(label.shape)


def _radius(
    model: tuple, positive: bool, x: Rows, label: Rows, z: Rows, r: Rows, shift: Rows, t: Rows
) -> Rows:
    """``R² = 2(xᵀu − ½‖u‖² + tβ − F(z))`` for feasible ``(u, t)``, at the weakest rival.

    The elastic net is the Lasso with ``√l2·I`` stacked under ``D``; ``w`` is the part of ``u``
    that belongs to those rows.
    """
    D, W, b, lam, l2 = model
    own = label[:, None] == np.arange(len(b))
    g, beta = (own @ W.T)[:, None] - W.T, (own @ b)[:, None] - b
    primal = ((x - z @ D.T) ** 2).sum(-1) / 2 + (lam * abs(z) + l2 / 2 * z**2).sum(-1)

    u = r[:, None] - np.tensordot(shift, D.T, 1)
    w = -np.sqrt(l2) * (z[:, None] + shift)
    q = np.tensordot(u, D, 1) + np.sqrt(l2) * w - t[..., None] * g
    energy = (u**2).sum(-1) + (w**2).sum(-1)
    # `noise` times a magnitude bounds the rounding of this function.
    noise = (sum(D.shape) + 8) * np.finfo(np.float64).eps
    bulk = np.sqrt(energy)[..., None] * np.sqrt((D**2).sum(0) + l2) + abs(t[..., None] * g)
    excess = (((q if positive else abs(q)) + noise * bulk) / lam).max(-1)

    # Scale (u, t) by the best factor that keeps it feasible.
    linear = (x[:, None] * u).sum(-1) + t * beta
    theta = np.clip(linear / (energy + 1e-300), 0, 1 / np.maximum(excess, 1))
    value = theta * linear - theta**2 * energy / 2 - primal[:, None]
    size = (x**2).sum(-1) + primal + (abs(z) @ np.sqrt((D**2).sum(0))) ** 2
    value -= noise * (size[:, None] + theta * abs(t * beta) + theta**2 * energy)

    value = np.where((t >= 0) & np.isfinite(value), np.maximum(value, 0), 0)
    admissible = own.any(-1) & ((z >= 0).all(-1) | (not positive))
    return np.where(admissible, np.sqrt(2 * np.where(own, np.inf, value).min(-1)), 0)
