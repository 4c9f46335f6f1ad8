"""Draws the sweep's ratios, one panel for each series."""

from pathlib import Path

from matplotlib.figure import Figure

from splitcore._bench.sweep_workloads import SERIES, workload_name


def draw(ratios: dict[str, float], caption: str, path: Path) -> None:
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    figure.suptitle(f"Speed over PyTorch's fastest form, in float32 ({caption})")
    panels = figure.subplots(2, len(SERIES) // 2).flat
    for panel, (series, (title, axis, points, _)) in zip(panels, SERIES.items(), strict=True):
        measured = {
            n: ratios[workload_name(series, n)]
            for n in points
            if workload_name(series, n) in ratios
        }
        panel.axhline(1, color="tab:red", linewidth=1)
        panel.plot(list(measured), list(measured.values()), marker="o", markersize=3)
        panel.set(xlabel=axis, ylim=(0, 1.1 * max([2, *measured.values()])))
        panel.set_title(title, fontsize=10)
        if measured:
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=90)
