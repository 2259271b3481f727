import io
import sys

import numpy as np
import pytest
from matplotlib import pyplot

from jsc import plots

AWKWARD = ["_hidden", r"$\not math$ <b>"]


@pytest.fixture(autouse=True)
def close_figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_certified_accuracy_draws_the_curves_with_labels_as_typed():
    curves = dict(zip(AWKWARD, [[1, 0.5], [0.75, 0]], strict=True))
    figure = plots.certified_accuracy([0, 0.1], curves, xlabel=AWKWARD[1])
    figure.savefig(io.BytesIO())  # mathtext would raise here
    (ax,) = figure.axes
    assert legend(ax) == AWKWARD and ax.get_xlabel() == AWKWARD[1] and ax.get_ylabel()
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), [[0, 0.75], [0.1, 0]])


def test_gap_curves_add_to_the_users_axes():
    figure = pyplot.figure()
    ax = figure.subfigures(1, 2)[0].subplots()
    plots.gap_curves({"first": [0, 0.1]}, ax=ax)
    assert plots.gap_curves({0.3: [0, 0, 0.2]}, ax=ax) is figure
    assert legend(ax) == ["first", "0.3"]
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), [[0, 0], [1, 0], [2, 0.2]])


def test_atoms_are_tiled_in_order_with_zero_in_grey():
    dictionary = np.array([[2, 0, 0, -2], [0, 0, 0, 0], [-1, 0, 0, 0]]).T
    image = plots.atoms(dictionary).axes[0].images[0].get_array()
    np.testing.assert_array_equal(image[:2, :2], [[1, 0.5], [0.5, 0]])
    np.testing.assert_array_equal(image[:2, 3:], 0.5)
    np.testing.assert_array_equal(image[3:, :2], [[0, 0.5], [0.5, 0.5]])


@pytest.mark.parametrize(
    ("d", "shape", "expected"), [(12, (2, 2, 3), (5, 5, 3)), (7, None, (7, 7)), (6, (2, 3), (5, 7))]
)
def test_atoms_of_any_shape(d, shape, expected):
    (ax,) = plots.atoms(np.ones((d, 9)), shape=shape, count=4).axes
    assert ax.images[0].get_array().shape == expected and ax.get_title() == "4 of 9 atoms"


def test_attack_shows_both_inputs_on_one_scale_and_their_difference():
    figure = plots.attack([0, 1, 2, 2], [0, 1, 2, 4], labels=AWKWARD)
    figure.savefig(io.BytesIO())
    panels = figure.axes[0].child_axes
    titles = [f"Input: {AWKWARD[0]}", f"Attack: {AWKWARD[1]}", "Change, ℓ2 norm 2"]
    assert [panel.get_title() for panel in panels] == titles
    np.testing.assert_array_equal(
        [panel.images[0].get_array().ravel() for panel in panels],
        [[0, 0.25, 0.5, 0.5], [0, 0.25, 0.5, 1], [0.5, 0.5, 0.5, 1]],
    )


def test_a_failed_attack_on_a_blank_input_has_no_nan():
    panels = plots.attack(np.zeros(4), np.zeros(4)).axes[0].child_axes
    assert np.isfinite([panel.images[0].get_array() for panel in panels]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.certified_accuracy([0, 1], {"short": [1]}), r"'short' must have shape \(2,"),
        (lambda: plots.gap_curves({}), "curves is empty"),
        (lambda: plots.gap_curves({"all": np.ones((3, 4))}), "'all' must have one axis"),
        (lambda: plots.atoms(np.ones((6, 2)), shape=(2, 2)), "6 entries"),
        (lambda: plots.atoms(np.full((4, 2), np.nan)), "finite"),
        (lambda: plots.attack(np.ones(4), np.ones(5)), "adversarial must have shape"),
        (lambda: plots.attack(np.ones(4), np.ones(4), labels=[1]), "a pair"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\[plots\]"):
        plots.gap_curves({"a": [0, 1]})
