"""What the examples' plots of accuracy share."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


def save(figure: Figure, path: Path, **legend: Any) -> None:
    """Gives each panel percentages, a grid and a legend with these options, and writes the file."""
    for axes in figure.axes:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(alpha=0.3)
        axes.legend(**{"loc": "lower right"} | legend)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"the plot is in {path}")
