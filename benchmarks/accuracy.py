"""Check any solver's codes in float64."""

from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.workloads import Workload

TOLERANCE = 1e-5
"""The KKT residual that every solver is asked for."""


def dense(codes: Any) -> np.ndarray:
    """Any solver's codes in float64, less the dust that LARS leaves on atoms it has dropped."""
    if hasattr(codes, "cpu"):
        codes = codes.cpu().numpy()
    z = np.asarray(codes.toarray() if sparse.issparse(codes) else codes, np.float64)
    return np.where(np.abs(z) < 1e-12, 0, z)


def kkt_residual(workload: Workload, codes: Any) -> float:
    """The worst KKT residual, in float64, of the codes of the workload's first signals."""
    z, dictionary = dense(codes), workload.dictionary.astype(np.float64)
    c = (workload.x[: len(z)] - z @ dictionary.T) @ dictionary
    violation = np.where(z == 0, np.abs(c) - workload.lam, np.abs(c - workload.lam * np.sign(z)))
    return float(violation.max(initial=0))


def objective(workload: Workload, codes: Any) -> float:
    """The mean Lasso objective, in float64."""
    z = dense(codes)
    misfit = ((workload.x - z @ workload.dictionary.T) ** 2).sum() / 2
    return float(misfit + workload.lam * np.abs(z).sum()) / len(z)
