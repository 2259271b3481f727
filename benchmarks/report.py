"""The Markdown tables and the chart."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.measure import Row
from experiments.common import pyplot


def cell(value: Any) -> str:
    """A number to three figures or the nearest unit; anything else as it is."""
    if isinstance(value, int | float | np.number):
        return f"{value:,.0f}" if abs(float(value)) >= 100 else f"{value:.3g}"
    return str(value).replace("|", r"\|")


def line(row: Row) -> str:
    """One row, for the console."""
    return "  ".join(f"{name}: {_entry(row, name)}" for name in row if row[name] != "")


def table(rows: Sequence[Row]) -> str:
    """A Markdown table of the columns that hold anything, with notes last."""
    names = sorted(
        dict.fromkeys(name for row in rows for name in row if row[name] != ""),
        key=lambda name: name == "note",
    )
    lines = [names, ["---"] * len(names), *([_entry(row, name) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chart(rows: Sequence[Row]) -> Any:
    """The throughput of each solver on each workload, from the rows of the encode suite."""
    rows = [row for row in rows if "signals/s" in row]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    solvers = list(dict.fromkeys(row["solver"] for row in rows))
    figure, ax = pyplot.subplots(figsize=(10, 5), layout="constrained")
    width = 0.85 / len(solvers)
    for i, solver in enumerate(solvers):
        own = [row for row in rows if row["solver"] == solver]
        shift = (i - (len(solvers) - 1) / 2) * width
        places = [workloads.index(row["workload"]) + shift for row in own]
        bars = ax.bar(places, [row["signals/s"] for row in own], width, label=solver)
        ax.bar_label(bars, fmt=cell, fontsize=7, rotation=90, padding=2)
    ax.set_xticks(range(len(workloads)), workloads)
    ax.set(yscale="log", ylabel="Signals encoded per second")
    ax.margins(y=0.15)
    figure.legend(loc="outside upper center", ncols=len(solvers), fontsize="small", frameon=False)
    return figure


def _entry(row: Row, name: str) -> str:
    """Objectives differ in their fourth figure."""
    return f"{row[name]:.5f}" if name == "objective" and name in row else cell(row.get(name, ""))
