import gc
import os

import jax
import pytest

from jsc import kernels

# Several test processes can share one GPU only if each takes memory as it needs it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "Agg")
gc.set_threshold(100_000)  # tracing makes many objects and little garbage

# These spend their time compiling, and neither study rounding nor compare runs bit for bit.
UNOPTIMIZED = {
    *("attacks", "benchmarks", "derivative", "docs", "figures", "fit", "flax", "gap"),
    *("generalization", "head_start", "mnist", "model", "rows", "sklearn", "smoothing", "step"),
    *("synthetic", "threads", "transformations"),
}


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """Skipping XLA's last optimisations saves those modules a third of their time."""
    quick = request.path.stem.removeprefix("test_") in UNOPTIMIZED
    jax.config.update("jax_disable_most_optimizations", quick)


_WITHOUT_KERNELS = jax.make_user_context(False)  # keeps the compiled programs apart


@pytest.fixture
def without_kernels(monkeypatch):
    """Take the path that accelerators take."""
    monkeypatch.setattr(kernels, "available", lambda: False)
    with _WITHOUT_KERNELS(True):
        yield


@pytest.fixture(params=["default", "without kernels"])
def each_path(request):
    if request.param != "default":
        request.getfixturevalue("without_kernels")
