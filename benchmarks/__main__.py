"""Time jsc beside its peers. Compare figures only within one run, on a quiet machine."""

import argparse
import os
import platform
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import jax
import pooch

from benchmarks import blas, encoding, peers, report, robustness, training
from benchmarks.measure import Row
from benchmarks.workloads import NAMES, Workloads
from experiments import common

SUITES = {
    suite.__name__.replace("_", "-"): suite
    for suite in (
        encoding.encode,
        encoding.batches,
        encoding.gpu,
        encoding.others,
        encoding.gradient,
        encoding.vmap,
        encoding.scaling,
        encoding.first_call,
        encoding.cores,
        training.train,
        training.dictionary,
        robustness.certify,
        robustness.classes,
        robustness.rounding,
        robustness.attack,
    )
}
_PACKAGES = {"spams-bin", "scikit-learn", "jaxopt", "foolbox", "torch", "jax"}


def parser() -> argparse.ArgumentParser:
    """The experiments' options, and those that choose what to time."""
    options = common.parser(__doc__, "benchmarks")
    options.prog = "python -m benchmarks"
    add = options.add_argument
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="all by default")
    add("--workloads", nargs="+", choices=NAMES, default=NAMES, help="all by default")
    add("--model", type=Path, help="the supervised MNIST model; trained if not given")
    add("--cifar", default="cifar10", help="CIFAR-10, or an .npz file of it (%(default)s)")
    add(
        "--cache",
        type=Path,
        default=pooch.os_cache("jsc") / "workloads",
        help="where learned dictionaries are kept (%(default)s)",
    )
    return options


def machine() -> str:
    """The hardware, and the versions and BLAS kernels of the packages that are timed."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    parts = [f"{next(names, platform.processor() or platform.machine())}, {peers.CORES} cores"]
    if jax.default_backend() != "cpu":
        parts.append(jax.devices()[0].device_kind)
    versions = {f"{d.name} {d.version}" for d in metadata.distributions() if d.name in _PACKAGES}
    parts.append(", ".join(sorted(versions)))
    if peers.installed("spams"):
        blas.import_spams()
    parts += [f"{name} kernels in {package}" for package, name in sorted(blas.kernels().items())]
    return "; ".join(parts)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the chosen suites. The tables are rewritten after each, so a stopped run keeps them."""
    args = parser().parse_args(arguments)
    # PyTorch and the suites' own processes share the GPU with this one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    workloads = Workloads(
        args.cache, args.workloads, args.quick, args.model, args.cifar, args.data_dir, args.seed
    )
    quick = ". A quick run: the figures are not representative" if args.quick else ""
    output = common.Report(args.out, machine() + quick)
    results: dict[str, list[Row]] = {}
    sections = []
    for name in args.suites:
        title, start = f"## {name}\n\n{SUITES[name].__doc__}", time.perf_counter()
        print(f"\n{title}\n")
        results[name] = []
        for row in SUITES[name](workloads):
            print(report.line(row), flush=True)
            results[name].append(row)
        print(f"({time.perf_counter() - start:.0f} s)")
        if results[name]:
            sections += [title, report.table(results[name])]
        text = "\n\n".join(["# Benchmarks", output.note, *workloads.notes, *sections])
        (args.out / "results.md").write_text(text + "\n", encoding="utf-8")
        output.json({"data": workloads.notes, "suites": results})
        if name == "encode" and results[name]:
            output.figure("encode", report.chart(results[name]))
    print(f"Wrote {args.out / 'results.md'}")


if __name__ == "__main__":
    main()
