"""How long the dashboard takes to show a long run and a wide one, in Chromium."""

import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import figure, finish, heading, seconds

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browser import address, chromium
from fleets import Fleet
from helpers import write_history


def made_up_round(clients: int) -> dict[str, Any]:
    names = [f"board-{number}" for number in range(clients)]
    return {
        "metrics": {"train.loss": random.random(), "test.accuracy": random.random()},
        "clients": names,
        "client_metrics": {name: {"train.loss": random.random()} for name in names},
        "distances": {name: random.random() for name in names},
        "timeline": {name: [["train", 0, random.random(), True]] for name in names},
    }


def show(browser: Any, rounds: int, clients: int) -> None:
    heading(f"The dashboard, with {rounds:,} rounds of {clients:,} clients")
    with tempfile.TemporaryDirectory() as folder, Fleet(folder) as fleet:
        file = write_history(Path(folder, "run"), (made_up_round(clients) for _ in range(rounds)))
        figure("its history", file.stat().st_size / 1e6, "MB")
        url = address(fleet.start("dashboard", ".", "--listen=127.0.0.1:0"))

        def load() -> None:
            page.goto(url)
            page.wait_for_selector("canvas")
            page.wait_for_selector("#clients .client")

        with browser.new_context() as context:
            page = context.new_page()
            figure("the first view", seconds(load), "s")
            figure("a later one", seconds(load), "s")


if __name__ == "__main__":
    with chromium() as started:
        show(started, 10_000, 10)
        show(started, 1000, 1000)
    finish()
