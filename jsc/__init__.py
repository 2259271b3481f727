"""Sparse coding with robustness you can prove."""

from jsc.encoder.api import ConvergenceError, encode, lasso
from jsc.encoder.iterate import Solution
from jsc.encoder.solvers import FISTA, ISTA, ActiveSetCG
from jsc.images import normalize, raw_radius, signal_radius
from jsc.model import ABSTAIN, Model, predict, scores
