"""The picture of a comparison."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from crossfuse.pipeline.paired import Interval


def comparison_plot(
    names: Sequence[str],
    intervals: Mapping[str, Sequence[Interval]],
    sizes: Mapping[str, Sequence[float]],
) -> Figure:
    """A row for each name, and a panel for each title."""
    panels, rows = len(intervals) + len(sizes), range(len(names))
    figure = Figure(figsize=(2 + 2.6 * panels, 1.2 + 0.32 * len(names)), layout="constrained")
    every = figure.subplots(1, panels, sharey=True, squeeze=False)[0]
    for axes, (title, found) in zip(every, intervals.items(), strict=False):
        reaches = [[i.value - i.low for i in found], [i.high - i.value for i in found]]
        axes.errorbar([interval.value for interval in found], rows, xerr=reaches, fmt="o")
        axes.locator_params("x", nbins=4)
        axes.set_title(title, fontsize="medium")
        if min(i.low for i in found) <= 0 <= max(i.high for i in found):
            axes.axvline(0, color="grey", linestyle=":")
    for axes, (title, values) in zip(every[len(intervals) :], sizes.items(), strict=True):
        bars = axes.barh(rows, values, color="lightgrey")
        axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3, fontsize="small")
        axes.set(xticks=[], xlim=(0, 1.5 * max(values)))
        axes.set_title(title, fontsize="medium")
    every[0].set_yticks(rows, names, parse_math=False)
    every[0].invert_yaxis()
    return figure
