from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest

from jsc.training import checkpoint

VERSION_1 = Path(__file__).parents[1] / "files/checkpoint-v1.safetensors"
TREE = {"epoch": 3, "weights": np.float32([[1, 2], [3, 4]])}
TEMPLATE = {"epoch": 0, "weights": np.zeros((2, 2), np.float32)}
RUN = {"atoms": 2, "shape": (2, 2)}


def test_round_trip_with_an_optimiser_and_a_key(tmp_path):
    template = (optax.adam(0.1).init(TEMPLATE["weights"]), jax.random.key(0), 0, np.zeros(2))
    tree = (jax.tree.map(lambda a: a + 1, template[0]), jax.random.key(5), 9, np.ones(2) / 3)
    assert checkpoint.restore(tmp_path / "run", template, RUN) is None
    checkpoint.save(tmp_path / "run", tree, RUN)
    state, key, epoch, wide = checkpoint.restore(tmp_path / "run", template, RUN)
    chex.assert_trees_all_equal(state, tree[0], strict=True)
    assert key == tree[1]
    assert (type(epoch), epoch, wide.tolist()) == (int, 9, [1 / 3, 1 / 3])


def test_version_1_still_opens():
    chex.assert_trees_all_equal(checkpoint.restore(VERSION_1, TEMPLATE, RUN), TREE)


@pytest.mark.parametrize(
    "template, run, message",
    [
        (TEMPLATE, RUN | {"atoms": 4}, "atoms was 2 and is now 4"),
        (TEMPLATE, RUN | {"radius": 0.5}, "radius was None and is now 0.5"),
        (TEMPLATE | {"weights": np.zeros((2, 3), np.float32)}, RUN, "other shapes or types"),
        (TEMPLATE | {"weights": np.zeros((2, 2))}, RUN, "other shapes or types"),
        (TEMPLATE | {"momentum": 0.0}, RUN, "other shapes or types"),
    ],
)
def test_another_run_is_refused(template, run, message):
    with pytest.raises(checkpoint.CheckpointError, match=message):
        checkpoint.restore(VERSION_1, template, run)


def test_truncated_checkpoint(tmp_path):
    (tmp_path / "run").write_bytes(VERSION_1.read_bytes()[:-1])
    with pytest.raises(checkpoint.CheckpointError, match=r"truncated.*Delete it"):
        checkpoint.restore(tmp_path / "run", TEMPLATE, RUN)
