"""`make releases`: builds the release from git history, and mixes its processes with today's."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import redpoll
from clients import APP, is_as_simulated
from fleets import Fleet
from helpers import REDPOLL, ROOT, history, wait_until, write
from samples import study

RELEASE = "caeea8e"

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="session")
def released():
    """Its command, in an environment of its own."""
    folder = ROOT / "target/releases" / RELEASE
    if not (folder / "venv/bin/redpoll").exists():
        (folder / "source").mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder / "source", check=True)
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        subprocess.run([folder / "venv/bin/pip", "install", "-q", folder / "source"], check=True)
    command = [str(folder / "venv/bin/redpoll")]
    assert "backup" not in subprocess.check_output([*command, "--help"], text=True)
    return command


@pytest.fixture(params=["old workers", "old coordinator"])
def mix(request, released):
    """The coordinator's command, and the workers'."""
    return (REDPOLL, released) if request.param == "old workers" else (released, REDPOLL)


def undisturbed(released):
    Path("calm").mkdir()
    with Fleet("calm", study.APP) as fleet:
        return study.play(fleet, 6, released, released)


def test_on_a_fleet_and_after_the_rest_is_upgraded(mix, released):
    with Fleet(app=study.APP) as fleet:
        study.play(fleet, 2, released, released)
        study.play(fleet, 4, *mix)
        assert study.play(fleet, 6) == undisturbed(released)


@pytest.mark.parametrize("way", ["directory", "redis", "old manager", "new manager"])
def test_through_a_store_or_a_standing_manager(mix, released, way, server):
    flags = ["--clients=a,b", "--strategy=fedadam", "--fraction=0.5", "--config=size=300000"]
    with Fleet(app=APP) as fleet:
        if "manager" in way:
            fleet.start_manager(program=released if way == "old manager" else REDPOLL)
            meets, joins = f"--manager={fleet.admin}", f"--join={fleet.join}"
        else:
            meets = joins = f"--store={server.url if way == 'redis' else 'store'}"
        for name in "ab":
            worker = fleet.start("worker", "app.py", joins, f"--name={name}", program=mix[1])
            worker.says("joined")
        for last in (3, 8):
            own = [meets, "--out=out", f"--rounds={last}"]
            fleet.start("run", "app.py", *own, *flags, program=mix[0]).ends(0)
    assert not any(line["failures"] for line in history("out"))
    assert is_as_simulated(*flags, "--rounds=8")


def test_an_old_workers_lost_state_is_explained_and_can_be_reset(released):
    with Fleet(app=APP) as fleet:
        run = fleet.run("--clients=a", "--rounds=2")
        fleet.worker("a", "--dir=a", program=released)
        assert run.ends(0).count("upgrade Redpoll at client a") == 1
        shutil.rmtree("a/state")
        assert "--reset-state" in fleet.run("--clients=a", "--rounds=4").ends(1)
        fleet.run("--clients=a", "--rounds=4", "--reset-state=a").ends(0)
    assert [line["metrics"]["train.calls"] for line in history("out")] == [1, 2, 1, 2]


def test_the_release_refuses_a_folder_whose_state_it_does_not_know(released):
    with Fleet(app=APP) as fleet:
        fleet.start("run", "app.py", "--clients=1", "--rounds=1").ends(0)
        old = fleet.start("run", "app.py", "--clients=1", "--rounds=2", program=released)
        assert "upgrade it" in old.ends(1)


@pytest.mark.parametrize("way", ["--listen=127.0.0.1:0", "--store=store"])
def test_a_site_with_secret_seeds_turns_an_old_worker_away(released, way):
    with Fleet(app=APP) as fleet:
        fleet.run("--clients=site", "--rounds=1")
        flags = ["--join", fleet.join, "--name=site", "--clients=a", "--secret-seed", "--out=site"]
        site = fleet.start("run", "app.py", *flags, way)
        if "listen" in way:
            wait_until(Path("site/join.url").exists)
        joins = "--join=site/join.url" if "listen" in way else way
        old = fleet.start("worker", "app.py", joins, "--name=a", program=released)
        site.says("worker a is turned away: the run needs secret-seed")
    assert "train took" not in old.log


@pytest.mark.parametrize("way", ["--listen=127.0.0.1:0", "--store=store"])
def test_an_old_worker_is_not_sent_an_extra_but_serves_a_plain_round(released, way):
    hook = """
    @app.round
    def own(model, server):
        return server.train(model, extra=1 if server.round == 2 else None).aggregate()
    """
    with Fleet(app=APP) as fleet:
        write("own.py", APP + hook)
        run = fleet.start("run", "own.py", "--clients=a", "--rounds=2", "--out=out", way)
        if "listen" in way:
            wait_until(Path("out/join.url").exists)
        joins = "--join=out/join.url" if "listen" in way else way
        fleet.start("worker", "app.py", joins, "--name=a", program=released)
        assert "client a: the run needs custom-calls, which its Redpoll lacks" in run.ends(1)
    assert len(history("out")) == 1 and not Path("a-2.began").exists()


@pytest.mark.parametrize("way", ["--listen=127.0.0.1:0", "--store=store"])
def test_an_old_worker_serves_a_run_that_ships_but_not_one_with_same_code(released, way):
    with Fleet(app=APP) as fleet:
        flags = ["run", "app.py", "--clients=a", "--out=out", "--ship", way]
        run = fleet.start(*flags, "--rounds=1")
        run.says("shipping app")
        joins = "--join=out/join.url" if "listen" in way else way
        fleet.start("worker", "app.py", joins, "--name=a", program=released)
        run.ends(0)
        fleet.start(*flags, "--rounds=2", "--same-code").says("worker a is turned away")
    assert "code" not in history("out")[0] and not Path("a-2.began").exists()


@pytest.mark.parametrize("way", ["--listen=127.0.0.1:0", "--store=store"])
def test_an_old_worker_trains_a_flat_model_but_is_not_sent_a_nested_one(released, way):
    app = """
        import collections, numpy as np, redpoll
        app = redpoll.App()
        app.init(lambda ctx: {"net": {"w": np.zeros(2)}} if ctx.config else
                 collections.OrderedDict(w=np.zeros(2)))
        app.train(lambda model, ctx: ({"w": model["w"] + 1}, 1))
    """
    for out, config in ("flat", []), ("nested", ["--config=nested=1"]):
        with Fleet(app=app) as fleet:
            flags = ["--clients=a", "--rounds=2", f"--out={out}", way, *config]
            run = fleet.start("run", "app.py", *flags)
            if "listen" in way:
                wait_until(Path(out, "join.url").exists)
            joins = f"--join={out}/join.url" if "listen" in way else way
            fleet.start("worker", "app.py", joins, "--name=a", "--once", program=released)
            assert ("which its Redpoll lacks" in run.ends(len(config))) == bool(config)
    assert redpoll.load("flat/model.safetensors")["w"].tolist() == [2, 2]


@pytest.mark.parametrize("way", ["--listen=127.0.0.1:0", "--store=store"])
def test_an_old_worker_gets_whole_models_and_is_not_asked_to_compress(released, way):
    flags = ["--clients=a", "--config=size=5000", "--compress-down=int4", "--rounds=3"]
    with Fleet(app=APP) as fleet:
        run = fleet.start("run", "app.py", *flags, "--out=out", way)
        if "listen" in way:
            wait_until(Path("out/join.url").exists)
        joins = "--join=out/join.url" if "listen" in way else way
        fleet.start("worker", "app.py", joins, "--name=a", program=released)
        run.ends(0)
        more = ["run", "app.py", *flags[:-1], "--out=out", way, "--rounds=4"]
        refused = fleet.start(*more, "--asynchronous=every=1,concurrency=1")
        assert "client a: the run needs custom-calls" in refused.ends(1)
        fleet.start(*more, "--compress=int8").says("a is turned away: the run needs compress")
    assert [line["bytes_down"] for line in history("out")] == [2 * 20_000] * 3
    assert is_as_simulated(*flags) and not Path("a-4.began").exists()
