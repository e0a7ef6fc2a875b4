"""The mean and the deviation of a column over all sites, as a task graph that spans a fleet.

python examples/tables/make_tables.py
python examples/statistics/with_graph.py

That starts a fleet on this machine. For a real one, give its admin.url; each site then runs
`TABLE=/path/to/table.csv redpoll worker with_graph.py --join join.url --name SITE`.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import redpoll

SITES = ["north", "south", "east"]

app = redpoll.App()


def column() -> np.ndarray:
    return np.loadtxt(os.environ["TABLE"], delimiter=",", skiprows=1, usecols=0)


@app.function
def sums() -> dict[str, float]:
    return {"count": len(values := column()), "total": values.sum()}


@app.function
def squares(mean: float) -> float:
    return ((column() - mean) ** 2).sum()


def describe(url: str | Path) -> str:
    runner, graph = redpoll.FleetRunner(url), {}
    for site in SITES:
        graph["sums", site] = (runner.function("sums", on=site, request_timeout=60),)
        graph["squares", site] = (runner.function("squares", on=site, request_timeout=60), "mean")
    all_sums, all_squares = ([(step, site) for site in SITES] for step in ("sums", "squares"))
    graph["count"] = (lambda parts: sum(part["count"] for part in parts), all_sums)
    graph["mean"] = (lambda parts, n: sum(part["total"] for part in parts) / n, all_sums, "count")
    graph["deviation"] = (lambda parts, n: np.sqrt(sum(parts) / n), all_squares, "count")
    wanted = ["count", "mean", "deviation"]
    count, mean, deviation = redpoll.graph.get(graph, wanted, num_workers=len(SITES))
    return f"{count} rows: mean {mean:.4f}, deviation {deviation:.4f}"


@contextlib.contextmanager
def local_fleet() -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(*words: str, **variables: str) -> None:
            command, env = [sys.executable, "-m", "redpoll", *words], os.environ | variables
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.terminate)
            process.stdout.readline()

        start("manager", "--listen", "127.0.0.1:0", "--dir", ".")
        for site in SITES:
            flags = ["--join", "join.url", "--name", site, "--send-tracebacks"]
            start("worker", os.path.abspath(__file__), *flags, TABLE=os.path.abspath(f"{site}.csv"))
        yield Path(folder, "admin.url")


if __name__ == "__main__":
    with contextlib.nullcontext(sys.argv[1]) if sys.argv[1:] else local_fleet() as url:
        print(describe(url))
