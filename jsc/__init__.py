"""Sparse coding with robustness you can prove."""

from jsc import datasets, plots, synthetic, training
from jsc.attacks.minimal import minimal_attack
from jsc.attacks.projected import pgd
from jsc.attacks.target import Attack
from jsc.certificates.api import certified_accuracy, certify
from jsc.certificates.dual import Certificate
from jsc.certificates.gap import babel, coherence, encoder_gap
from jsc.certificates.generalization import GeneralizationBound, generalization_bound, measure_bound
from jsc.certificates.paper import PaperCertificate
from jsc.certificates.smoothing import SmoothCertificate, smooth
from jsc.certificates.verify import verify
from jsc.certificates.witness import Witness
from jsc.encoder.api import ConvergenceError, encode, lasso
from jsc.encoder.solvers import FISTA, ISTA, ActiveSetCG
from jsc.encoder.stepping import Solution
from jsc.images import normalize, raw_radius, signal_radius
from jsc.model import ABSTAIN, Model, predict, scores
from jsc.storage import load, load_metadata, save
from jsc.training.dictionary import learn_dictionary
from jsc.training.loop import TrainingError, fit
from jsc.training.start import init_model

__all__ = [
    "ABSTAIN",
    "FISTA",
    "ISTA",
    "ActiveSetCG",
    "Attack",
    "Certificate",
    "ConvergenceError",
    "GeneralizationBound",
    "Model",
    "PaperCertificate",
    "SmoothCertificate",
    "Solution",
    "TrainingError",
    "Witness",
    "babel",
    "certified_accuracy",
    "certify",
    "coherence",
    "datasets",
    "encode",
    "encoder_gap",
    "fit",
    "generalization_bound",
    "init_model",
    "lasso",
    "learn_dictionary",
    "load",
    "load_metadata",
    "measure_bound",
    "minimal_attack",
    "normalize",
    "pgd",
    "plots",
    "predict",
    "raw_radius",
    "save",
    "scores",
    "signal_radius",
    "smooth",
    "synthetic",
    "training",
    "verify",
]
