"""True radii of tiny models, by enumerating sign patterns. Shares nothing with jsc."""

import itertools

import numpy as np
from scipy.optimize import LinearConstraint, minimize, nnls

import jsc

KINDS = ("plain", "lengths", "duplicate", "empty atom", "empty code", "tie", "per atom", "elastic")


def least_norm(rows, bounds):
    """min ‖v‖ subject to rows @ v >= bounds (Lawson and Hanson's reduction to NNLS)."""
    lengths = np.linalg.norm(rows, axis=1)
    constant = lengths < 1e-9
    if (bounds[constant] > 1e-11).any():
        return np.inf
    if constant.all():
        return 0.0
    rows, bounds = (
        rows[~constant] / lengths[~constant, None],
        (bounds / lengths.clip(1e-9))[~constant],
    )
    system, target = np.vstack([rows.T, bounds]), np.eye(rows.shape[1] + 1)[-1]
    residual = system @ nnls(system, target, maxiter=1000)[0] - target
    if residual[-1] > -1e-10:
        return np.inf
    v = -residual[:-1] / residual[-1]
    # On an infeasible system NNLS can return rounding noise, which is nowhere near feasible.
    return np.linalg.norm(v) if (rows @ v >= bounds - 1e-3).all() else np.inf


def true_radii(model, x):
    """Per class, the distance to the nearest signal at which another class ties or wins.

    Where the Lasso has several solutions the extreme ones have independent atoms, so the
    patterns below cover the worst of them.
    """
    parts = model.dictionary, model.weights, model.bias, model.l2, x
    D, W, b, l2, x = (np.asarray(part, float) for part in parts)
    p, K = W.shape
    lam, radii = np.broadcast_to(np.asarray(model.lam, float), p), np.full(K, np.inf)
    for signs in itertools.product((0, 1) if model.positive else (-1, 0, 1), repeat=p):
        signs = np.array(signs)
        on = signs != 0
        gram = D[:, on].T @ D[:, on] + l2 * np.eye(on.sum())
        if on.any() and np.linalg.eigvalsh(gram)[0] < 1e-10:
            continue
        # In this region the code is z + Z v and the inactive correlations are c + C v.
        Z = np.linalg.solve(gram, D[:, on].T)
        z = Z @ x - np.linalg.solve(gram, (lam * signs)[on])
        C, c = D[:, ~on].T - D[:, ~on].T @ D[:, on] @ Z, D[:, ~on].T @ (x - D[:, on] @ z)
        rows, bounds = [signs[on, None] * Z, -C], [-signs[on] * z, c - lam[~on]]
        if not model.positive:
            rows, bounds = [*rows, C], [*bounds, -c - lam[~on]]
        if least_norm(np.vstack(rows), np.concatenate(bounds)) >= radii.max():
            continue
        for label, rival in itertools.permutations(range(K), 2):
            g = W[on, label] - W[on, rival]
            margin = g @ z + b[label] - b[rival]
            distance = least_norm(np.vstack([*rows, -g @ Z]), np.hstack([*bounds, margin]))
            radii[label] = min(radii[label], distance)
    return radii


def best_dual_radius(model, x, label, code):
    """The largest radius that any witness proves, from a general-purpose QP solver."""
    W, b, lam, root = model.weights, model.bias, model.lam, np.sqrt(model.l2)
    D, x = np.vstack([model.dictionary, root * np.eye(len(W))]), np.pad(x, (0, len(W)))
    primal = ((x - D @ code) ** 2).sum() / 2 + lam @ np.abs(code)

    def against(rival):
        rows = np.column_stack([D.T, W[:, rival] - W[:, label]])
        linear = np.append(x, b[label] - b[rival])
        found = minimize(
            lambda w: (w[:-1] @ w[:-1] / 2 - linear @ w, np.append(w[:-1], 0) - linear),
            np.zeros(len(linear)),
            jac=True,
            method="SLSQP",
            bounds=[(None, None)] * len(x) + [(0, 100)],
            constraints=LinearConstraint(rows, -np.inf if model.positive else -lam, lam),
            options={"ftol": 1e-14, "maxiter": 500},
        )
        return np.sqrt(2 * max(-found.fun - primal, 0))

    return min(against(rival) for rival in range(len(b)) if rival != label)


def tiny_problem(rng, d, p, kind, positive=False):
    """A float64 model with three classes and a signal, awkward in the way that `kind` names."""
    D, W, b = rng.normal(size=(d, p)), rng.normal(size=(p, 3)), rng.normal(size=3) * 0.1
    if p <= d and rng.random() < 0.7:
        D = np.linalg.qr(D)[0] + rng.choice([0, 0.03]) * rng.normal(size=(d, p))
    D /= np.linalg.norm(D, axis=0)
    x, lam, l2 = rng.normal(size=d), np.full(p, rng.uniform(0.03, 0.6)), 0.0
    if kind == "lengths":
        D *= np.exp(rng.normal(size=p))
    elif kind == "duplicate":
        D[:, 1] = rng.choice([-1, 1]) * D[:, 0]
    elif kind == "empty atom":
        D[:, 0] = 0
    elif kind == "empty code":
        x *= rng.uniform(0, 1) * lam[0] / np.abs(x @ D).max()
    elif kind == "tie":  # exact, or broken at about the size of float32's rounding
        W[:, 1], b[1], b[2] = W[:, 0], b[0], b[0] - 2
        W[:, 1] += rng.choice([0, 1e-7, 1e-5]) * rng.normal(size=p)
    elif kind == "per atom":
        lam *= np.exp(0.5 * rng.normal(size=p))
    elif kind == "elastic":
        l2 = rng.choice([1e-3, 0.1, 2.0])
    return jsc.Model(D, W, b, lam, positive, float(l2)), x
