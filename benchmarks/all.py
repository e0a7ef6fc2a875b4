"""Runs the benchmarks that are named, or all, each in a process of its own.

With `RUNS=3` in the environment it runs them three times, and then prints each figure's median.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from measure import FIGURES_FILE, figure, heading

NAMES = [
    "fedavg",
    "robust",
    "optimisers",
    "files",
    "models",
    "rounds",
    "algorithms",
    "mapper",
    "graph",
    "orders",
    "cluster",
    "fleet",
    "training",
    "lines",
    "adapters",
    "privacy",
    "dashboard",
]


def run_once(names: list[str]) -> tuple[bool, dict[tuple[str, str, str, int], float]]:
    """Whether all have met their targets, and their figures by heading, name, unit and repeat."""
    with tempfile.NamedTemporaryFile("r") as file:
        env, folder = {**os.environ, FIGURES_FILE: file.name}, Path(__file__).parent
        codes = [subprocess.call([sys.executable, folder / f"{x}.py"], env=env) for x in names]
        figures, repeats = {}, Counter[tuple[str, str, str]]()
        for title, name, unit, value in map(json.loads, file):
            repeats[title, name, unit] += 1
            figures[title, name, unit, repeats[title, name, unit]] = value
    return not any(codes), figures


def show_medians(runs: list[dict[tuple[str, str, str, int], float]]) -> None:
    last_title = None
    for key in runs[0]:
        (title, name, unit, _), values = key, [run[key] for run in runs if key in run]
        if title != last_title:
            heading(f"Medians of {len(runs)} runs: {title}")
        figure(name, statistics.median(values), unit, f"{min(values):,.2f} to {max(values):,.2f}")
        last_title = title


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"no benchmark is called {', '.join(unknown)}; there are {', '.join(NAMES)}")
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    runs = [run_once(sys.argv[1:] or NAMES) for _ in range(int(os.environ.get("RUNS", 1)))]
    if len(runs) > 1:
        show_medians([figures for _, figures in runs])
    sys.exit(not all(has_met for has_met, _ in runs))


if __name__ == "__main__":
    main()
