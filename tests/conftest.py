import contextlib
import gc
import os

import jax
import pytest

from jsc import hardware, kernels

# Several test processes can share one GPU only if each takes memory as it needs it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "Agg")
gc.set_threshold(100_000)  # tracing makes many objects and little garbage

# XLA reads its flags anew for each compilation, and subprocesses inherit them.
FLAGS = os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "")
    + " --xla_flags_reset=true --xla_cpu_parallel_codegen_split_count=1"
)
SLOW = bool(os.environ.get("JSC_SLOW_TESTS"))
# These study rounding or kernels, so they compile as for users.
OPTIMIZED = {"kernels", "soundness"} | ({"row_by_row", "shortlist", "solvers"} if SLOW else set())
# The first runs for long. The second checks an attack against radii that are compiled already.
LEVELS = {"test_examples_run[README.md]": 1, "test_minimal_attack_meets_the_true_radius": 0}
# These study what is built on the solver. Without the slow tests, they leave its kernels out.
ABOVE_THE_SOLVER = {
    "attacks",
    "benchmarks",
    "commands",
    "docs",
    "figures",
    "fit",
    "flax",
    "generalization",
    "mnist",
    "sklearn",
    "smoothing",
    "step",
    "synthetic",
}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Unoptimised code compiles up to five times as fast."""
    if item.get_closest_marker("slow") and not SLOW:
        pytest.skip("Compiles for long: set JSC_SLOW_TESTS=1.")
    level = LEVELS.get(item.name, 3 * (item.path.stem.removeprefix("test_") in OPTIMIZED))
    flags = f"{FLAGS} --xla_backend_optimization_level={level}"
    flags += f" --xla_llvm_disable_expensive_passes={str(level < 3).lower()}"
    os.environ["XLA_FLAGS"] = flags


_PATH = jax.make_user_context("default")  # keeps the compiled programs apart
_MULTIPLIES_FAST = hardware.multiplies_fast
hardware.multiplies_fast = lambda dtype: True  # every CPU tests the rough products


@pytest.fixture
def with_instructions(monkeypatch):
    """Take the path of a CPU with just the given features."""
    monkeypatch.setattr(hardware, "multiplies_fast", _MULTIPLIES_FAST)

    def choose(*features):
        monkeypatch.setattr(hardware, "__cpu_features__", dict.fromkeys(features, True))
        return _PATH(features)

    return choose


@contextlib.contextmanager
def _without_kernels():
    with pytest.MonkeyPatch.context() as patch, _PATH("without kernels"):
        patch.setattr(kernels, "available", lambda: False)
        yield


@pytest.fixture
def without_kernels():
    """Take the path that accelerators take."""
    with _without_kernels():
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_path(request):
    """A CPU compiles that path in little more than half the time."""
    above = request.path.stem.removeprefix("test_") in ABOVE_THE_SOLVER
    with _without_kernels() if above and not SLOW else contextlib.nullcontext():
        yield


@pytest.fixture(params=["default", "without kernels"])
def each_path(request):
    if request.param != "default":
        request.getfixturevalue("without_kernels")
