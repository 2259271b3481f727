"""Plots of certificates, encoder gaps, atoms and attacks. They need the ``plots`` extra.

Each function draws on ``ax``, or on a new pyplot figure, and returns the figure. Labels are shown
as typed, never parsed as mathtext.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jsc import extras, inputs
from jsc.inputs import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def certified_accuracy(
    radii: ArrayLike,
    curves: Mapping[str, ArrayLike],
    *,
    xlabel: str = "ℓ2 radius",
    ax: "Axes | None" = None,
) -> "Figure":
    """Accuracy against the size of the perturbation.

    Args:
        radii: ``(r,)``.
        curves: For each label, ``(r,)`` accuracies in ``[0, 1]``, as `jsc.certified_accuracy`
            gives them.
        xlabel: The label of the horizontal axis.
        ax: Where to draw.
    """
    radii = _vector(radii, "radii")
    lines = {label: (radii, _vector(y, repr(label), len(radii))) for label, y in curves.items()}
    figure, ax = _canvas(ax)
    _curves(ax, lines, xlabel, "Accuracy")
    ax.set_ylim(-0.02, 1.02)
    ax.yaxis.set_major_formatter("{x:.0%}")
    return figure


def gap_curves(curves: Mapping[str, ArrayLike], *, ax: "Axes | None" = None) -> "Figure":
    """The encoder gap ``τ*_s`` of a data set against ``s``.

    Args:
        curves: For each label, ``(p,)`` gaps: ``jsc.encoder_gap(dictionary, x, lam).min(0)``.
        ax: Where to draw.
    """
    gaps = {label: _vector(gap, repr(label)) for label, gap in curves.items()}
    figure, ax = _canvas(ax)
    lines = {label: (np.arange(len(gap)), gap) for label, gap in gaps.items()}
    _curves(ax, lines, "Atoms set aside, s", "Encoder gap τ*ₛ")
    return figure


def atoms(
    dictionary: ArrayLike,
    *,
    shape: Sequence[int] | None = None,
    count: int = 64,
    ax: "Axes | None" = None,
) -> "Figure":
    """The first atoms as a grid of images, each scaled to its largest entry, with zero in grey.

    Args:
        dictionary: ``(d, p)``, with atoms as columns.
        shape: ``(height, width)`` or ``(height, width, 1 or 3)``. By default a square if ``d``
            allows it, otherwise one row.
        count: At most this many atoms are drawn.
        ax: Where to draw.
    """
    dictionary = np.asarray(inputs.numbers(dictionary, "The dictionary"), np.float64)
    inputs.check_dictionary(dictionary)
    inputs.check_finite(dictionary, "The dictionary")
    inputs.check_count(count, "count")
    height, width, channels = shape = _image_shape(len(dictionary), shape)
    tiles = [_around_grey(atom).reshape(shape) for atom in dictionary.T[:count]]
    columns = min(math.ceil(math.sqrt(len(tiles) * (height + 1) / (width + 1))), len(tiles))
    grid = np.ones((math.ceil(len(tiles) / columns), height + 1, columns, width + 1, channels))
    for i, tile in enumerate(tiles):
        grid[i // columns, :-1, i % columns, :-1] = tile
    figure, ax = _canvas(ax, (6, 6.4))
    mosaic = grid.reshape(-1, columns * (width + 1), channels)[:-1, :-1]
    _picture(ax, mosaic, f"{len(tiles)} of {dictionary.shape[1]} atoms")
    return figure


def attack(
    x: ArrayLike,
    adversarial: ArrayLike,
    *,
    shape: Sequence[int] | None = None,
    labels: Sequence[object] | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """One input beside its attack, on one grey scale, and their difference, magnified.

    Args:
        x: One signal, ``(d,)``.
        adversarial: The attacked signal, ``(d,)``, such as a row of ``minimal_attack(...).x``.
        shape: As in `atoms`.
        labels: The predictions before and after.
        ax: The space to draw the three pictures in.
    """
    x = _vector(x, "x")
    pair = np.stack([x, _vector(adversarial, "adversarial", len(x))])
    inputs.check_finite(pair, "x and adversarial")
    shape = _image_shape(len(x), shape)
    if labels is not None and len(labels) != 2:
        raise ValueError(f"labels must be a pair, before and after; got {len(labels)} of them.")
    before, after = ("", "") if labels is None else (f": {label}" for label in labels)
    change = pair[1] - pair[0]
    images = [*(pair - pair.min()) / (np.ptp(pair) or 1), _around_grey(change)]
    titles = [f"Input{before}", f"Attack{after}", f"Change, ℓ2 norm {np.linalg.norm(change):.3g}"]
    figure, ax = _canvas(ax, (8, 3.2))
    ax.set_axis_off()
    for i, (image, title) in enumerate(zip(images, titles, strict=True)):
        _picture(ax.inset_axes((0.34 * i, 0, 0.32, 0.9)), image.reshape(shape), title)
    return figure


def _canvas(ax: "Axes | None", size: tuple[float, float] = (6, 4.2)) -> tuple["Figure", "Axes"]:
    if ax is None:
        pyplot = extras.require("matplotlib.pyplot", "plots")
        return pyplot.subplots(figsize=size, layout="constrained")
    figure: Any = ax.figure
    return figure.figure, ax  # a subfigure's `figure` is the whole one, as is a figure's


def _vector(value: ArrayLike, name: str, length: int | None = None) -> Float[np.ndarray, " n"]:
    array = np.asarray(inputs.numbers(value, name), np.float64)
    if array.ndim != 1 or length not in (None, len(array)):
        wanted = "one axis" if length is None else f"shape ({length},)"
        raise ValueError(f"{name} must have {wanted}; got shape {array.shape}.")
    return array


def _curves(ax: "Axes", lines: Mapping[str, tuple], xlabel: str, ylabel: str) -> None:
    if not lines:
        raise ValueError("curves is empty; give at least one label and its values.")
    earlier, names = ax.get_legend_handles_labels()
    drawn = [ax.plot(x, y, label=str(label))[0] for label, (x, y) in lines.items()]
    legend = ax.legend(earlier + drawn, names + [str(label) for label in lines], fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel)
    ax.margins(x=0)
    ax.grid(alpha=0.3)


def _image_shape(d: int, shape: Sequence[int] | None) -> tuple[int, int, int]:
    if shape is None:
        side = math.isqrt(d)
        return (side, side, 1) if side**2 == d else (1, d, 1)
    full = (*shape, 1) if len(shape) == 2 else tuple(shape)
    if len(full) != 3 or full[2] not in (1, 3) or min(full) < 1 or math.prod(full) != d:
        raise ValueError(
            f"shape must be (height, width) or (height, width, 1 or 3) with {d} entries in all; "
            f"got {tuple(shape)}."
        )
    return full[0], full[1], full[2]


def _around_grey(values: Float[np.ndarray, " d"]) -> Float[np.ndarray, " d"]:
    return 0.5 + 0.5 * values / (np.abs(values).max() or 1)


def _picture(ax: "Axes", image: Float[np.ndarray, "height width channels"], title: str) -> None:
    ax.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    ax.set_title(title, parse_math=False)
    ax.set_axis_off()
