"""Runs the benchmarks that are named, or all, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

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


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"no benchmark is called {', '.join(unknown)}; there are {', '.join(NAMES)}")
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    folder = Path(__file__).parent
    codes = [
        subprocess.call([sys.executable, folder / f"{name}.py"]) for name in sys.argv[1:] or NAMES
    ]
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
