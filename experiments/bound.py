"""Theorem 4.1 against the number of samples, beside the robust gap measured on synthetic data."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tqdm.auto import tqdm

import jsc
from experiments import common
from experiments.synthetic import LAM, setting
from jsc import synthetic

RADIUS, RAMP, DELTA = 0.01, 0.05, 0.05
SIZES = (200, 1000, 5000, 30_000, 300_000)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = common.parser(__doc__, "bound").parse_args(argv)
    sizes, held_out = (SIZES[:2], 1000) if args.quick else (SIZES, 100_000)
    model_key, train_key, test_key = jax.random.split(jax.random.key(args.seed), 3)
    truth = setting(model_key)
    x, y = map(np.asarray, synthetic.non_separable(train_key, truth, sizes[-1]))
    test = synthetic.non_separable(test_key, truth, held_out)
    report = common.Report(
        args.out,
        f"Synthetic, non-separable: ν = {RADIUS}, a ramp loss of width {RAMP}, δ = {DELTA}, "
        f"{held_out:,} held-out signals",
    )

    rows, bounds = [], []
    for m in tqdm(sizes, desc="samples", unit="size"):
        model = least_squares(truth.dictionary, x[:m], y[:m])
        bound = jsc.measure_bound(model, x[:m], radius=RADIUS, lipschitz=1 / RAMP, delta=DELTA)
        seen, unseen = _losses(model, x[:m], y[:m]), _losses(model, *test)
        bounds.append(bound)
        rows.append(
            {
                "m": m,
                "training risk": seen.mean(),
                "held-out risk": unseen.mean(),
                "gap": abs(seen.mean() - unseen.mean()),
                "standard error": unseen.std() / held_out**0.5,
                "s": int(bound.arguments["s"]),
                "τ*": bound.arguments["gap"],
                "η": bound.arguments["eta"],
                "bound": bound.value,
            }
        )
    report.table(rows)
    for m, bound in zip(sizes, bounds, strict=True):
        print(f"m = {m:,}. {bound.explain()}")

    figure, (ax,) = common.panels(1)
    m = np.geomspace(sizes[0], 1e8, 50)
    curve = jsc.generalization_bound(**bounds[-1].arguments | {"m": m})
    ax.loglog(m, curve.value, "C0:", label=f"Formula with τ*, η of m = {sizes[-1]:,}")
    values = np.array([bound.value for bound in bounds])
    valid = np.array([bound.valid for bound in bounds])
    ax.plot(sizes, np.where(valid, values, np.nan), "C0o", label="Theorem 4.1")
    ax.plot(sizes, np.where(valid, np.nan, values), "C0x", label="A condition fails")
    ax.axhline(1, color="0.4", linewidth=1, label="Vacuous above this line")
    gaps, errors = ([row[name] for row in rows] for name in ("gap", "standard error"))
    ax.errorbar(sizes, gaps, errors, fmt="C1o-", label="Measured, ± standard error")
    ax.set(xlabel="Training samples m", ylabel="Robust generalisation gap")
    ax.set_title("The generalisation bound")
    ax.legend(fontsize="small")
    ax.grid(alpha=0.3)
    report.figure("bound", figure)
    report.json({"measured": rows, "bounds": bounds, "curve": {"m": m, "value": curve.value}})


def least_squares(dictionary: Array, x: Float[np.ndarray, "m d"], y: np.ndarray) -> jsc.Model:
    """The model whose unit ``w`` is fitted to the labels by ridge regression on the codes."""
    z = np.asarray(jsc.encode(dictionary, x, LAM))
    w = np.linalg.solve(z.T @ z + 0.01 * np.eye(z.shape[1]), z.T @ (1 - 2 * y).astype(z.dtype))
    return synthetic.binary_model(dictionary, w / np.linalg.norm(w), LAM)


@jax.jit
def robust_loss(model: jsc.Model, x: Float[Array, "n d"], y: Int[Array, " n"]) -> Array:
    """The ramp loss after two steps to the point of the ball that the gradient calls worst."""

    def margins(v: Array) -> Array:
        both = jsc.scores(model, x + v)
        return (both[:, 0] - both[:, 1]) * (1 - 2 * y)

    def step(v: Array, _: None) -> tuple[Array, Array]:
        margin, pull_back = jax.vjp(margins, v)
        (slope,) = pull_back(jnp.ones_like(margin))
        length = jnp.linalg.norm(slope, axis=1, keepdims=True)
        return -RADIUS * slope / jnp.maximum(length, 1e-30), margin

    _, visited = jax.lax.scan(step, jnp.zeros_like(x), length=3)
    return jnp.clip(1 - visited.min(0) / RAMP, 0, 1)


def _losses(model: jsc.Model, x: np.ndarray | Array, y: np.ndarray | Array) -> np.ndarray:
    """`robust_loss` in blocks of one size, so that it is compiled once."""
    x, y, block = np.asarray(x), np.asarray(y), 200
    parts = [
        robust_loss(model, x[i : i + block], y[i : i + block]) for i in range(0, len(x), block)
    ]
    return np.concatenate(parts, dtype=np.float64)


if __name__ == "__main__":
    main()
