"""Make sure that the peers multiply with kernels that suit the CPU, and say which they use."""

import importlib
import os
from pathlib import Path
from types import ModuleType
from unittest import mock

import scipy.linalg  # noqa: F401  (its OpenBLAS, and NumPy's, must choose their kernels first)
import threadpoolctl

_SETTING = "OPENBLAS_CORETYPE"
_WITH_AVX2 = {"Haswell", "Zen", "SkylakeX", "Cooperlake", "SapphireRapids"}


def kernels() -> dict[str, str]:
    """For each package with a loaded OpenBLAS, the CPU whose kernels it runs."""
    return {
        Path(library["filepath"]).parent.name.removesuffix(".libs"): library["architecture"]
        for library in threadpoolctl.threadpool_info()
        if library["internal_api"] == "openblas"
    }


def import_spams() -> ModuleType:
    """SPAMS, with AVX2 kernels if the CPU has AVX2 and the user has chosen no others.

    Its wheel holds OpenBLAS 0.3.15, which runs SSE kernels on CPUs newer than itself. SPAMS then
    takes up to three times as long. AVX-512 kernels do not make it faster still.
    """
    ours = _SETTING not in os.environ and _WITH_AVX2 & set(kernels().values())
    with mock.patch.dict(os.environ, {_SETTING: "Haswell"} if ours else {}):
        return importlib.import_module("spams")
