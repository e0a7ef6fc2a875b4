"""A client answers only for its own time."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from clients import APP, began, held, is_as_simulated
from dask_cluster import DaskCluster
from fleets import Fleet
from helpers import history, wait_until
from redpoll import DaskRunner, LocalRunner, Run
from test_run import app_of

pytestmark = pytest.mark.slow

MISSED = "it missed the deadline of 1.5 s"


@pytest.fixture(scope="module")
def dask():
    with DaskCluster(2) as cluster:
        yield DaskRunner(cluster.client)


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


@pytest.mark.parametrize("workers", [0, 1, 2, 8, "dask"])
def test_time_in_a_simulations_queue_does_not_count(workers, request):
    # In the run's own process, nothing can end a call.
    hang = 1.6 if workers == 0 else 600
    app = app_of(train=lambda model, ctx: time.sleep(hang * (ctx.index < 2)) or (model, 1))
    runner = request.getfixturevalue("dask") if workers == "dask" else LocalRunner(workers)
    [r] = Run(app, 8, deadline=1.5, quorum=0.5, runner=runner).rounds(1)
    assert (r.clients, r.failures) == (list("234567"), {"0": MISSED, "1": MISSED})


@pytest.mark.parametrize("runner", [LocalRunner(2), "dask"], ids=["local", "dask"])
def test_a_replaced_process_whose_setup_blocks_holds_nobody_up(runner, request, caplog):
    hung = Path("hung").absolute()

    def train(model, ctx):
        if (ctx.round, ctx.index) == (1, 0):
            hung.touch(), time.sleep(600)
        return model, 1

    app = app_of(setup=lambda ctx: time.sleep(600 * hung.exists()), train=train)
    runner = request.getfixturevalue("dask") if runner == "dask" else runner
    rounds = Run(app, 3, deadline=1.5, quorum=0.5, interval=0.1, runner=runner).rounds(10**6)
    assert next(rounds).failures == {"0": MISSED}

    def has_said_so():
        assert next(rounds).clients == ["0", "1", "2"]
        return "has not got through the app's setup" in caplog.text

    wait_until(has_said_so)
    assert "the others go on" in caplog.text
    rounds.close()


def outlasts(process, seconds):
    with pytest.raises(subprocess.TimeoutExpired):
        process.popen.wait(seconds)


FLAGS = ["--clients=a,b", "--rounds=2", "--quorum=0.5", "--deadline=4"]


def all_counted(run):
    run.ends(0)
    assert [line["failures"] for line in history("out")] == [{}, {}]
    assert is_as_simulated(*FLAGS)


def test_the_deadline_waits_for_a_manager_that_is_away(fleet):
    fleet.start_manager(), fleet.worker("a"), fleet.worker("b")
    hold = held("b-2")
    run = fleet.start("run", "app.py", "--manager", fleet.admin, "--out=out", *FLAGS)
    began("b-2"), fleet.manager.kill(), hold.unlink()
    outlasts(run, 5), fleet.manager.start()
    all_counted(run)


def test_the_deadline_waits_for_a_manager_that_has_stalled(fleet):
    fleet.start_manager(), fleet.worker("a"), fleet.worker("b")
    hold = held("b-2")
    run = fleet.start("run", "app.py", "--manager", fleet.admin, "--out=out", *FLAGS)
    began("b-2"), fleet.manager.popen.send_signal(signal.SIGSTOP)
    outlasts(run, 9), fleet.manager.popen.send_signal(signal.SIGCONT)
    outlasts(run, 2), hold.unlink()
    all_counted(run)


def test_a_client_that_hangs_behind_a_standing_manager_is_cut_off(fleet):
    held("b-2")
    fleet.start_manager()
    run = fleet.start("run", "app.py", "--manager", fleet.admin, "--out=out", *FLAGS)
    fleet.worker("a"), fleet.worker("b")
    run.ends(0)
    assert "it missed the deadline of 4 s" in history("out")[1]["failures"]["b"]
    assert history("out")[1]["clients"] == ["a"]


@pytest.mark.parametrize("way", ["manager", "store"])
def test_a_worker_that_was_cut_off_gets_the_time_to_set_up_again(fleet, way):
    held("b-1")
    if way == "manager":
        fleet.start_manager(), fleet.worker("a"), fleet.worker("b")
    else:
        for name in "ab":
            fleet.start("worker", "app.py", "--store=store", f"--name={name}").says("has joined")
    meets = f"--manager={fleet.admin}" if way == "manager" else "--store=store"
    slow = ["--config=in_setup=time.sleep(3)", "--config=in_train=time.sleep(1.5)"]
    fleet.start("run", "app.py", meets, "--out=out", "--evaluate-every=0", *FLAGS, *slow).ends(0)
    assert [line["clients"] for line in history("out")] == [["a"], ["a", "b"]]


def test_a_simulation_that_was_suspended_with_its_processes_blames_nobody(fleet):
    hold = held("b-2")
    run = fleet.start("run", "app.py", "--out=out", *FLAGS)
    client = began("b-2")
    run.popen.send_signal(signal.SIGSTOP), os.kill(client, signal.SIGSTOP)
    outlasts(run, 5), run.popen.send_signal(signal.SIGCONT)
    outlasts(run, 0.3), os.kill(client, signal.SIGCONT), hold.unlink()
    all_counted(run)


def test_the_deadline_waits_for_a_worker_that_another_has_leased(fleet):
    fleet.start_manager(), fleet.worker("a"), fleet.worker("b")
    hold = held("a-1")
    run = fleet.start("run", "app.py", "--manager", fleet.admin, "--out=out", *FLAGS)
    began("a-1"), began("b-1")
    with fleet.connect().request("b"):
        hold.unlink()
        run.says("which others have leased"), outlasts(run, 1)
    all_counted(run)


def test_the_deadline_waits_for_a_redis_that_is_away(fleet, server):
    for name in "ab":
        fleet.start("worker", "app.py", "--store", server.url, f"--name={name}").says("has joined")
    hold = held("b-2")
    run = fleet.start("run", "app.py", "--store", server.url, "--out=out", *FLAGS)
    began("b-2"), server.kill(), hold.unlink()
    outlasts(run, 5), server.start()
    all_counted(run)


@pytest.mark.parametrize("where", ["simulation", "fleet"])
def test_a_coordinator_that_was_suspended_blames_nobody(fleet, where):
    hold = held("b-2")
    if where == "fleet":
        run = fleet.run(*FLAGS)
        fleet.worker("a"), fleet.worker("b")
    else:
        run = fleet.start("run", "app.py", "--out=out", *FLAGS)
    began("b-2"), run.popen.send_signal(signal.SIGSTOP), hold.unlink()
    outlasts(run, 5), run.popen.send_signal(signal.SIGCONT)
    all_counted(run)
