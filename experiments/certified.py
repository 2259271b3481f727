"""Train one model on the dual certificate, and measure it in pixel units."""

import functools
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import jsc
from experiments import common
from jsc import plots

MNIST_RADIUS = 1.58
PUBLISHED = {"Local-Lip": 0.558, "GloRo": 0.628, "Nearest prototypes": 0.730}
"""Deterministic certified accuracies on MNIST at `MNIST_RADIUS`; docs/training.md has sources."""
LAM = 0.1
SPARE = 1.08
"""Training aims this far past the radius, since test images are harder than training ones."""


def shifted(shape: tuple[int, ...], key: PRNGKeyArray, x: Array) -> Array:
    """Roll three images in ten by one pixel. A roll keeps the mean and the norm."""
    images = x.reshape(len(x), *shape)
    options = [images, *(jnp.roll(images, step, axis) for axis in (1, 2) for step in (1, -1))]
    choice = jax.random.choice(key, 5, (len(x),), p=jnp.array([0.7, *[0.075] * 4]))
    return jnp.stack(options)[choice, jnp.arange(len(x))].reshape(x.shape)


def attacked_accuracy(
    model: jsc.Model, images: np.ndarray, y: np.ndarray, radius: float, key: PRNGKeyArray
) -> float:
    """The accuracy left by PGD on the pixels, which like the certificate are not clipped."""

    def classify(pixels: Array) -> Array:
        return jsc.scores(model, jsc.normalize(pixels)[0])

    x, _ = jsc.normalize(images)
    guide_key, key = jax.random.split(key)
    guide = jsc.minimal_attack(model, x, key=guide_key, restarts=3).x - x
    attack = jsc.pgd(classify, images.reshape(x.shape), y, radius, key=key, steps=30, init=guide)
    return 1 - float(attack.success.mean())


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    parser = common.parser(__doc__, "certified")
    parser.add_argument("--data", default="mnist", help="a data set's name, tfds:NAME or a path")
    parser.add_argument(
        "--radius", type=float, default=MNIST_RADIUS, help="in the images' units (%(default)s)"
    )
    parser.add_argument(
        "--validate", action="store_true", help="measure on the last sixth of the training set"
    )
    options = parser.parse_args(arguments)
    data, note = common.images(options.data, options.data_dir)
    train, y_train, test, y = data.x_train, data.y_train, data.x_test, data.y_test
    if options.validate:
        cut = len(train) * 5 // 6
        train, y_train, test, y = train[:cut], y_train[:cut], train[cut:], y_train[cut:]
        note += f"; measured on {len(test):,} held-out training images"
    atoms, epochs, attacked = (150, 5, 100) if options.quick else (750, 30, 1000)
    report, radius = common.Report(options.out, note), options.radius
    train_key, attack_key = jax.random.split(jax.random.key(options.seed))

    began = time.perf_counter()
    x, scale = jsc.normalize(train)
    model = jsc.fit(
        x,
        y_train,
        atoms=atoms,
        lam=LAM,
        radius=jsc.signal_radius(SPARE * radius, scale),
        positive=True,
        augment=functools.partial(shifted, train.shape[1:]) if train.ndim > 2 else None,
        epochs=epochs,
        key=train_key,
        progress=True,
    )
    seconds = time.perf_counter() - began
    jsc.save(model, report.out / "model.safetensors", {"preprocessing": "normalize", "note": note})

    x, scale = jsc.normalize(test)
    cert = jsc.certify(model, x)
    if (jsc.verify(model, x, cert) < cert.radius).any():
        raise RuntimeError("verify did not confirm a radius. Please report this as a bug.")
    cert = jsc.Certificate(cert.label, jsc.raw_radius(cert.radius, scale), None)
    subset = jax.tree.map(lambda part: part[:attacked], cert)
    summary = {
        "pixel radius": radius,
        "clean accuracy": np.mean(cert.label == y),
        "certified accuracy, confirmed by verify": jsc.certified_accuracy(cert, y, radius),
        "images attacked": len(subset.label),
        "of those, certified": jsc.certified_accuracy(subset, y[:attacked], radius),
        "of those, correct under attack": attacked_accuracy(
            model, test[:attacked], y[:attacked], radius, attack_key
        ),
        "training seconds": seconds,
    }

    radii = np.linspace(0, 2 * radius, 201)
    curve = jsc.certified_accuracy(cert, y, radii)
    figure = plots.certified_accuracy(
        radii, {"jsc, certified": curve}, xlabel="ℓ2 radius in pixels"
    )
    ax = figure.axes[0]
    for name, marker in ("certified", "k+"), ("correct under attack", "kx"):
        label = f"jsc, first {len(subset.label):,} images: {name}"
        ax.plot(radius, summary[f"of those, {name}"], marker, label=label)
    if options.data == "mnist":
        for (name, accuracy), marker in zip(PUBLISHED.items(), "vs^", strict=True):
            ax.plot(MNIST_RADIUS, accuracy, marker, fillstyle="none", label=f"{name} (published)")
    ax.legend(fontsize="small", loc="lower left")
    report.figure("certified-accuracy", figure)
    report.figure("atoms", plots.atoms(model.dictionary, shape=test.shape[1:]))
    report.table([{"": name, "result": value} for name, value in summary.items()])
    report.json({"summary": summary, "radii": radii, "certified_accuracy": curve})


if __name__ == "__main__":
    main()
