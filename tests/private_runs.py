"""What the tests of secure aggregation and differential privacy share."""

import json
import subprocess
from pathlib import Path

import dp_accounting as dp
import redpoll
from helpers import REDPOLL, command


def simulate(train, model, clients, app=None, **settings):
    """A run in this process."""
    app = app or redpoll.App()
    if train:
        app.train(train)
    return redpoll.Run(app, clients, model=model, runner=redpoll.LocalRunner(0), **settings)


def oracle(noise, fraction, rounds, delta=1e-5, **options):
    accountant = dp.pld.PLDAccountant(**options)
    event = dp.GaussianDpEvent(noise)
    accountant.compose(dp.PoissonSampledDpEvent(fraction, event) if fraction < 1 else event, rounds)
    return accountant.get_epsilon(delta)


def report(folder):
    return json.loads(command("report", str(folder), "--json"))["privacy"]


def write_peers(names, path="peers.txt"):
    """Makes each worker's key in its default folder."""
    arguments = ([*REDPOLL, "identity", f"--name={name}"] for name in names)
    lines = [
        subprocess.run(x, capture_output=True, text=True, check=True).stdout for x in arguments
    ]
    Path(path).write_text("".join(lines))
    return lines
