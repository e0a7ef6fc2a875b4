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

APP = (ROOT / "tests/samples/recorded_app.py").read_text()
HASHES = ROOT / "tests/samples/recorded_runs.json"

# The number of clients, and the other flags. The app's config lists pairs of a round and a client.
RUNS = {
    "fedavg": (
        4,
        '--rounds=4 --quorum=0.5 --config=raises=[[2,"1"]] --config=sits_out=[[1,"3"],[3,"0"]]'
        ' --config=is_refused=[[3,"2"]]',
    ),
    "fedadam": (
        4,
        "--rounds=5 --strategy=fedadam --buffers=own.* --fraction=0.5 --evaluate-fraction=0.75"
        " --evaluate-every=2 --max-samples=80 --seed=7",
    ),
    "median": (4, '--rounds=3 --strategy=median --quorum=0.5 --config=sits_out=[[2,"1"]]'),
    "krum": (5, "--rounds=3 --strategy=krum:faulty=1 --seed=1"),
    # Updates travel through files, and "10" comes before "2" in the order of names.
    "large": (11, '--rounds=2 --config=large=true --quorum=0.5 --config=raises=[[2,"4"]]'),
    "torch": (2, "--rounds=3 --strategy=fedavgm --config=torch=true --config=large=true"),
}
RUNNERS = ["inline", "processes", "store", "dask", "fleet"]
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


def play(name, runner, scheduler=None):
    clients, flags = RUNS[name]
    flags = [f"--clients={clients}", *flags.split()]
    with Fleet(app=APP) as fleet:
        if runner == "fleet":
            run, joins = fleet.run(*flags), f"--join={fleet.join}"
        else:
            joins = {
                "inline": "--workers=0",
                "processes": "--workers=2",
                "store": "--store=store",
                "dask": f"--dask={scheduler}",
            }[runner]
            run = fleet.start("run", "app.py", "--out=out", joins, *flags)
        if runner in ("store", "fleet"):
            for index in range(clients):
                fleet.start("worker", "app.py", joins, f"--name={index}", "--threads=1", "--once")
        run.ends(0, 200)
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


@pytest.fixture(scope="module")
def dask():
    from dask_cluster import DaskCluster

    with DaskCluster(2) as cluster:
        yield cluster


def case(name, runner):
    is_quick = runner == "inline" and name in ("fedavg", "fedadam")
    return pytest.param(name, runner, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "runner"), [case(n, runner) for runner in RUNNERS for n in RUNS])
def test_a_run_gives_the_recorded_bits(name, runner, request):
    scheduler = request.getfixturevalue("dask").file if runner == "dask" else None
    assert play(name, runner, scheduler) == recorded(name)


@pytest.mark.slow
def test_a_run_through_sites_gives_the_recorded_bits():
    assert play_through_sites() == recorded("sites")


def record():
    found = {}
    for name in [*RUNS, "sites"]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            found[name] = play_through_sites() if name == "sites" else play(name, "inline")
    HASHES.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    record()
