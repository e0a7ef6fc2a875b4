"""Every runner gives the bits that were recorded for a few runs.

`python tests/test_recorded_runs.py` records them again. Do that only for a new run, or for a change
of results that is meant, and that users are told of.
"""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path

import pytest
from fleets import Fleet
from helpers import ROOT, history
from runners import Deployment

APP = (ROOT / "tests/samples/recorded_app.py").read_text()
HASHES = ROOT / "tests/samples/recorded_runs.json"

# The app's config lists the calls that go wrong, each as a round and a client. Runs with
# fewer clients come first, because a store's workers load the app even for a run that omits them.
RUNS = {
    "torch": {
        "clients": 2,
        "last": 3,
        "strategy": "fedavgm",
        "config": {"torch": True, "large": True},
    },
    "fedavg": {
        "clients": 4,
        "last": 4,
        "quorum": 0.5,
        "config": {
            "raises": [[2, "1"]],
            "sits_out": [[1, "3"], [3, "0"]],
            "is_refused": [[3, "2"]],
        },
    },
    "fedadam": {
        "clients": 4,
        "last": 5,
        "strategy": "fedadam",
        "buffers": ["own.*"],
        "fraction": 0.5,
        "evaluate_fraction": 0.75,
        "evaluate_every": 2,
        "max_samples": 80,
        "seed": 7,
    },
    "median": {
        "clients": 4,
        "last": 3,
        "strategy": "median",
        "quorum": 0.5,
        "config": {"sits_out": [[2, "1"]]},
    },
    "krum": {"clients": 5, "last": 3, "strategy": "krum:faulty=1", "seed": 1},
    # Updates travel through files, and "10" comes before "2" in byte order.
    "large": {
        "clients": 11,
        "last": 2,
        "quorum": 0.5,
        "config": {"large": True, "raises": [[2, "4"]]},
    },
}
FIELDS = ["round", "clients", "samples", "metrics", "client_metrics", "distances"]


def exact(value):
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    return value.hex() if isinstance(value, float) else value


def hashes(out):
    # The text of a failure depends on the runner.
    lines = [
        {field: exact(line[field]) for field in FIELDS} | {"failures": sorted(line["failures"])}
        for line in history(out)
    ]
    return {
        "model": hashlib.sha256(Path(out, "model.safetensors").read_bytes()).hexdigest(),
        "history": hashlib.sha256(json.dumps(lines, sort_keys=True).encode()).hexdigest(),
    }


def play(deployment, last, **settings):
    list(deployment.new_run(**settings).rounds(last))
    return hashes("out")


def play_through_sites():
    """One worker, a site that simulates its clients, and a site with workers of its own."""
    with Fleet(app=APP) as fleet:
        flags = ["--rounds=3", "--strategy=fedyogi", "--config=large=true"]
        run, top = fleet.run("--clients=3", *flags, '--config=sits_out=[[2,"d"]]'), fleet.join
        fleet.worker("e", waits=False)
        south = ["--name=south", "--clients=c,d", "--quorum=0.5", "--workers=0", "--out=south"]
        fleet.start("run", "app.py", "--join", top, *south)
        fleet.run("--join", top, "--name=north", "--clients=2", out="north")
        fleet.worker("a", waits=False), fleet.worker("b", waits=False)
        run.ends(0, 200)
    return hashes("out")


def recorded(name):
    return json.loads(HASHES.read_text())[name]


SLOW = [pytest.param(x, marks=pytest.mark.slow) for x in ("local", "dask", "store", "fleet")]


@pytest.fixture(scope="module", params=["inline", *SLOW])
def deployment(request, tmp_path_factory):
    with Deployment(request.param, tmp_path_factory.mktemp(request.param), APP) as deployment:
        yield deployment


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in ("torch", "large"))) for x in RUNS]
)
def test_a_run_gives_the_recorded_bits(deployment, name):
    assert play(deployment, **RUNS[name]) == recorded(name)


@pytest.mark.slow
def test_a_run_through_sites_gives_the_recorded_bits():
    assert play_through_sites() == recorded("sites")


def record():
    found = {}
    with tempfile.TemporaryDirectory() as home, Deployment("inline", home, APP) as inline:
        for name in [*RUNS, "sites"]:
            with contextlib.chdir(tempfile.mkdtemp(dir=home)):
                found[name] = play(inline, **RUNS[name]) if name in RUNS else play_through_sites()
    HASHES.write_text(json.dumps(found, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    record()
