"""Draw the comparison's later epochs from the file that `python -m benchmarks --json` saved."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure as Canvas

from benchmarks.harness import Figure

LABELS = {
    "lazyds-stream": "lazyds StreamDataset",
    "lazyds-map": "lazyds MapDataset",
    "lazyds-memory": "lazyds MapDataset, in memory",
    "memmap": ".npy memory map, bare gather",
    "h5py-reopen": "h5py, reopened for each item",
    "zarr": "zarr-python",
    "tensorstore": "TensorStore",
    "datasets": "Hugging Face datasets",
    "webdataset": "WebDataset",
    "ffcv": "FFCV",
    "dali": "DALI, on the CPU",
}
OURS, THEIRS = "#1a66b3", "#a3abb5"


def draw_panel(axes: Any, title: str, rates: dict[str, Figure]) -> None:
    names = sorted(rates, key=lambda name: rates[name].median)
    for row, name in enumerate(names):
        rate = rates[name]
        low, high = min(rate.values), max(rate.values)
        axes.barh(row, rate.median, 0.72, color=OURS if name.startswith("lazyds") else THEIRS)
        axes.hlines(row, low, high, color="black", linewidth=0.8)
        text = f"{float(f'{rate.median:.3g}'):,.0f}"
        axes.annotate(text, (high, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(names)), [LABELS.get(name, name) for name in names])
    axes.set(xticks=[], xlim=(0, 1.32 * max(max(each.values) for each in rates.values())))
    axes.set_title(title[0].upper() + title[1:], loc="left", fontweight="bold")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0)


def draw(saved: dict[str, Any], path: Path) -> None:
    """One panel of bars for each workload."""
    panels: dict[str, dict[str, Figure]] = {}
    for each in saved["results"]:
        if each["best"] and not each["error"]:
            rates = panels.setdefault(saved["workloads"][each["workload"]], {})
            rates[each["contender"]] = Figure([taken["rate"] for taken in each["later"]])
    rows = (len(panels) + 2) // 2
    canvas = Canvas((12, 3.1 * rows), layout="constrained")
    grid = list(canvas.subplots(rows, 2, squeeze=False).flat)
    for axes, (title, rates) in zip(grid, panels.items(), strict=False):
        draw_panel(axes, title, rates)
    for axes in grid[len(panels) :]:
        axes.set_axis_off()
    caption = (
        "Shuffled batches of 256, warm page cache,\nafter the first epoch.\n"
        "Worker counts chosen by a short probe.\nBars are medians, and lines are ranges.\n"
        "Each panel has its own linear scale.\n\n" + saved["machine"]
    )
    grid[len(panels)].text(-0.3, 0.5, caption, va="center", linespacing=1.5, in_layout=False)
    canvas.suptitle("Samples per second: longer is faster", fontsize=15)
    canvas.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, nargs="?", default=Path("docs/benchmarks.png"))
    args = parser.parse_args()
    draw(json.loads(args.results.read_text()), args.chart)


if __name__ == "__main__":
    main()
