"""Timing, peak memory and the report that the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

# A process inherits its parent's peak, so a small one stands between us and the command.
_LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
sys.exit(os.waitstatus_to_exitcode(status))
"""

# The variable that names a file to which each figure is added too, as a line of JSON.
FIGURES_FILE = "REDPOLL_FIGURES"

_missed: list[str] = []
_headings: list[str] = [""]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(works: Mapping[str, Callable[[], object]], runs: int) -> dict[str, float]:
    """Each work's median time. They take turns, so that the machine's moods hit all alike."""
    turns = [{name: seconds(work) for name, work in works.items()} for _ in range(runs)]
    return {name: statistics.median(turn[name] for turn in turns) for name in works}


def launched(command: Sequence[str | os.PathLike[str]]) -> list[str | os.PathLike[str]]:
    """The command, made to print its peak RSS in MiB when it has ended."""
    return [sys.executable, "-S", "-c", _LAUNCHER, *command]


def peak_and_seconds(command: Sequence[str | os.PathLike[str]]) -> tuple[float, float]:
    """The command's peak RSS in MiB, and its time."""
    start = time.perf_counter()
    printed = subprocess.check_output(launched(command), timeout=900)
    return float(printed.split()[-1]), time.perf_counter() - start


def chosen(*parts: str) -> list[str]:
    """The parts of a benchmark that the command line names, or else all."""
    if unknown := [name for name in sys.argv[1:] if name not in parts]:
        sys.exit(f"no part is called {', '.join(unknown)}; there are {', '.join(parts)}")
    return sys.argv[1:] or list(parts)


def heading(text: str) -> None:
    _headings.append(text)
    print(f"\n{text}", flush=True)


def figure(name: str, value: float, unit: str, note: str = "") -> None:
    print(f"  {name:46} {value:10,.2f} {unit:4} {note}".rstrip(), flush=True)
    if path := os.environ.get(FIGURES_FILE):
        with open(path, "a") as file:
            print(json.dumps([_headings[-1], name, unit, float(value)]), file=file)


def at_least(name: str, value: float, unit: str, target: float) -> None:
    _judge(name, value, unit, f"at least {target:,.4g}", value >= target)


def at_most(name: str, value: float, unit: str, target: float) -> None:
    _judge(name, value, unit, f"at most {target:,.4g}", value <= target)


def _judge(name: str, value: float, unit: str, target: str, met: bool) -> None:
    figure(name, value, unit, f"target: {target}" + ("" if met else "  MISSED"))
    if not met:
        _missed.append(name)


def unmeasured(name: str, reason: str) -> None:
    """A target that could not be measured counts as missed."""
    print(f"  {name:46} NOT MEASURED: {reason}", flush=True)
    _missed.append(name)


def finish() -> None:
    sys.exit(f"missed: {'; '.join(_missed)}" if _missed else 0)
