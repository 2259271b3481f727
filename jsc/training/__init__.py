"""The pure parts that `jsc.fit` loops over."""

from jsc.training.losses import certified_loss, loss
from jsc.training.update import State, init, step, unit_atoms

__all__ = ["State", "certified_loss", "init", "loss", "step", "unit_atoms"]
