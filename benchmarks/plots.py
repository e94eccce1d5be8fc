"""Draw a picture for each suite in a CSV file of results.

python -m benchmarks.plots RESULTS.csv FOLDER
"""

import csv
import itertools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

Row = dict[str, str]

_PANELS = {"forward_ms": "Forward, ms", "backward_ms": "Backward, ms", "peak_mb": "Peak memory, MB", "error": "Error"}
_COLOURS = {"float32": "#e07b39", "complex64": "#e07b39", "float64": "#1b6f8a", "complex128": "#1b6f8a", "": "#1b6f8a"}

# A log scale has no place for zero, and a reading of memory under this is noise.
_LEAST = {"peak_mb": 1.0, "error": 1e-17}


def _grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _style(row: Row) -> dict[str, object]:
    colour, marker = _COLOURS[row["dtype"]], "s" if row["layout"] == "COO" else "o"
    return {"color": colour, "marker": marker, "markerfacecolor": "none" if row["index"] == "int64" else colour}


def _variant(row: Row) -> str:
    return " ".join(row[name] for name in ("layout", "index", "dtype"))


def _failures(rows: list[Row]) -> str:
    """A format that a library lacks is worth a word only if it has none."""
    kinds = dict.fromkeys(row["status"].split(":")[0] for row in rows)
    if "ok" not in kinds:
        return " or ".join(kind for kind in kinds if kind != "unsupported" or len(kinds) == 1)
    return ", ".join(f"some: {kind}" for kind in kinds if kind not in ("ok", "unsupported"))


def _panel(axes: Axes, libraries: dict[str, list[Row]], column: str) -> None:
    for place, rows in enumerate(libraries.values()):
        for number, row in enumerate(rows):
            if row["status"] == "ok" and row[column]:
                spread = 0.6 * ((number + 0.5) / len(rows) - 0.5)
                value = max(float(row[column]), _LEAST.get(column, 0))
                axes.plot(value, place + spread, linestyle="", markersize=5, **_style(row))
        if place % 2 == 0:
            axes.axhspan(place - 0.5, place + 0.5, color="0.95", zorder=0)
    if axes.lines:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        axes.set_xlim(low / 1.5, high * 1.5)
        # Within a decade, LogLocator falls back on so many linear ticks that their labels collide.
        logarithmic = LogLocator(subs=(1, 2, 5) if high < 30 * low else (1,), numticks=5)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=(1, 2, 5)) if high < 2.5 * low else logarithmic)
        axes.xaxis.set_major_formatter("{x:.0e}" if column == "error" else "{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xticks([])
    axes.grid(axis="x", color="0.85")
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)


def figure_of(rows: list[Row]) -> Figure:
    cases = {
        case: _grouped(own, lambda row: row["library"]) for case, own in _grouped(rows, lambda r: r["case"]).items()
    }
    columns = [column for column in _PANELS if any(row[column] for row in rows)] or ["forward_ms"]
    heights = [0.85 + 0.26 * len(libraries) for libraries in cases.values()]
    figure = Figure(figsize=(3 + 2.3 * max(2, len(columns)), 0.9 + sum(heights)), dpi=90, layout="constrained")
    figure.suptitle(f"{rows[0]['suite']} on {rows[0]['hardware']}, {rows[0]['threads']}: left is better")
    parts = figure.subfigures(len(cases), 1, height_ratios=heights, squeeze=False)[:, 0]
    for part, (case, libraries) in zip(parts, cases.items(), strict=True):
        part.suptitle(case, x=0.01, horizontalalignment="left", fontsize=10, fontweight="bold")
        panels = part.subplots(1, len(columns), sharey=True, squeeze=False)[0]
        for axes, column in zip(panels, columns, strict=True):
            _panel(axes, libraries, column)
            is_all = column == "forward_ms" and "backward_ms" not in columns
            axes.set_xlabel("Time, ms" if is_all else _PANELS[column], fontsize=9)
        labels = [f"{name} ({failed})" if (failed := _failures(own)) else name for name, own in libraries.items()]
        panels[0].set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    if kinds := _grouped((row for row in rows if row["layout"]), _variant):
        handles = [Line2D([], [], linestyle="", label=label, **_style(own[0])) for label, own in kinds.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def draw(results: Path, folder: Path) -> list[Path]:
    """A picture never replaces another."""
    with results.open(newline="", encoding="utf-8") as file:
        suites = _grouped(csv.DictReader(file), lambda row: row["suite"])
    paths = []
    for suite, rows in suites.items():
        names = itertools.chain([suite], (f"{suite}-{number}" for number in itertools.count(2)))
        paths.append(next(path for name in names if not (path := folder / f"{name}.png").exists()))
        figure_of(rows).savefig(paths[-1])
    return paths


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(*draw(*map(Path, sys.argv[1:])), sep="\n")
