"""Draws a report: for each plan, its work coloured by core, beside a bar for each core's share."""

import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from splitcore._tools.plan.report import LABELS, Box, HeadImage, PlanPicture, PlanSummary, Report

# Titles are the user's own text, so a dollar sign in one must not start a formula.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 8.5,
    "svg.fonttype": "none",
}
_MOST_Y_LABELS = 12
_MOST_VECTOR_BOXES = 6000  # A picture with more boxes is rasterised.
# The smallest box that gets a border, as fractions of the picture's width and height. A border
# would hide the colour of a smaller box.
_LEAST_BORDERED = (0.005, 0.015)


def draw(report: Report, file: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        count = len(report.plans)
        heading = "\n".join(textwrap.fill(line, 130, max_lines=3) for line in report.heading())
        # A block mask has finer detail than tiles have, so its picture is taller.
        alone, each = (5.8, 3.2) if report.mask_summary else (4.2, 1.55)
        height = alone if count == 1 else 1 + each * count
        figure = Figure(figsize=(10, height), layout="constrained")
        figure.suptitle(heading, x=0.01, ha="left", fontsize=9.5)
        rows = figure.subplots(count, 2, squeeze=False, sharex="col", width_ratios=(3, 1))
        cores = max(len(plan.share_costs) for plan in report.plans)
        colours = _colours(cores, allow_pale=not report.mask_summary)
        for plan, (left, right) in zip(report.plans, rows, strict=True):
            _draw_work(left, plan.make_picture(), colours)
            _draw_shares(right, report, plan, colours)
            facts = ", ".join(f"{name} {value}" for name, value in plan.facts.items())
            left.set_title(LABELS[plan.partitioner], loc="left", fontweight="bold")
            left.set_title(facts, loc="right", fontsize=8.5)
        for left, right in rows[:-1]:
            left.set_xlabel("")
            right.set_xlabel("")
        # Without a format, matplotlib would add a suffix to a file name that has none.
        figure.savefig(file, dpi=120, format=file.suffix[1:] or "png")


def _colours(cores: int, allow_pale: bool) -> Any:
    """RGB colours as [cores, 3]. Beyond 10 cores, alternating shades tell neighbours apart.

    A block mask's picture allows no pale shades, because there a pale pixel is a sparse one.
    """
    if cores <= 10:
        return matplotlib.colormaps["tab10"](np.arange(10))[:, :3]
    colours = matplotlib.colormaps["turbo"](np.linspace(0.06, 0.96, cores))[:, :3]
    colours[0::2] *= 0.88
    colours[1::2] = 0.45 + 0.55 * colours[1::2] if allow_pale else 0.55 * colours[1::2]
    return colours


def _corners(boxes: list[Box]) -> Any:
    """The boxes' corners as [boxes, 4, 2], clockwise from the top left."""
    return np.array(boxes, float).reshape(-1, 5)[:, [[1, 2], [3, 2], [3, 4], [1, 4]]]


def _pixels(image: HeadImage, colours: Any, densest: float) -> Any:
    """An image as RGBA, in which a pixel whose visible fraction is `densest` is opaque.

    The square root keeps a few kept blocks among many hidden ones in sight.
    """
    return np.dstack([colours[image.cores], np.sqrt(image.visible / densest)])


def _draw_work(axes: Axes, picture: PlanPicture, colours: Any) -> None:
    outlines, corners = _corners(picture.outlines), _corners(picture.boxes)
    extent = outlines[:, 2].max(axis=0, initial=0)
    extent[extent == 0] = 1
    bordered = ((corners[:, 2] - corners[:, 0]) / extent >= _LEAST_BORDERED).all(axis=1)
    fills = colours[[box.core for box in picture.boxes]]
    many = len(corners) > _MOST_VECTOR_BOXES
    for collection in (
        PolyCollection(outlines, facecolors="0.94", linewidths=0),
        PolyCollection(corners, facecolors=fills, linewidths=0, antialiased=False, rasterized=many),
        PolyCollection(corners[bordered], facecolors="none", edgecolors="white", linewidths=0.3),
    ):
        axes.add_collection(collection)
    caption = picture.x_caption
    if densest := max([0, *(image.visible.max(initial=0) for _, image in picture.images)]):
        caption += (
            f"\nfull colour: {100 * densest:.3g}% of a pixel's pairs are visible; "
            f"half strength: {100 * densest / 4:.3g}%; blank: none"
        )
    for box, image in picture.images:
        if image.visible.any():
            place = (box.left, box.right, box.bottom, box.top)
            axes.imshow(_pixels(image, colours, densest), extent=place, aspect="auto", zorder=2)
    if picture.cuts:
        width = 1.3 if len(picture.cuts) <= 48 else 0.5
        axes.vlines(*zip(*picture.cuts, strict=True), color="black", linewidth=width)
    axes.set_xticks(list(picture.x_labels), picture.x_labels.values())
    labels = list(picture.y_labels.items())[:: len(picture.y_labels) // _MOST_Y_LABELS + 1]
    axes.set_yticks([place for place, _ in labels], [text for _, text in labels])
    axes.set(xlim=(0, extent[0]), ylim=(extent[1], 0))
    axes.set(xlabel=caption, ylabel=picture.y_caption)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_shares(axes: Axes, report: Report, plan: PlanSummary, colours: Any) -> None:
    half = 0.42 if report.cores <= 48 else 0.5
    bars = [
        Box(core, 0, core - half, cost, core + half) for core, cost in enumerate(plan.share_costs)
    ]
    axes.add_collection(PolyCollection(_corners(bars), facecolors=colours, linewidths=0))
    axes.axvline(sum(plan.share_costs) / report.cores, color="black", linestyle="--", linewidth=0.8)
    axes.set_xlim(0, 1.03 * max(each.largest for each in report.plans) or 1)
    axes.set_ylim(report.cores - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.set(xlabel=f"share ({report.unit}); the mean is dashed", ylabel="core")
    balance = plan.balance(report.cores)
    axes.set_title(f"largest {plan.largest:,}: {balance:.2f} x the mean", loc="right", fontsize=8.5)
    axes.spines[["top", "right"]].set_visible(False)
