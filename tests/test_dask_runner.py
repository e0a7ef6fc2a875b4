import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
import redpoll
from dask_cluster import DaskCluster
from helpers import (
    REDPOLL,
    ROOT,
    bits,
    command,
    history,
    is_alive,
    python,
    started,
    wait_until,
    write,
)
from redpoll import DaskRunner, LocalRunner, Run
from servers import free_port
from test_app_imports import POOLS, POOLS_PRINT, RUN, make_package
from test_flower_clients import project
from test_flower_servers import CLIENT, SERVER

pytestmark = pytest.mark.slow

DIGITS = ROOT / "examples/digits/app.py"


@pytest.fixture(scope="module")
def shared():
    with DaskCluster(2) as cluster:
        yield cluster


@pytest.fixture
def own():
    with DaskCluster(2) as cluster:
        yield cluster


def make_app(before=lambda ctx: None):
    """Its result depends on the global generators, the order of a set, and ctx.state."""
    app, log = redpoll.App(), Path("setups").absolute()

    @app.setup
    def setup(ctx):
        with log.open("a") as file:
            print(os.getppid(), file=file)

    @app.train
    def train(model, ctx):
        import random

        before(ctx)
        for _ in range(3):
            model["w"] += np.random.normal(size=model["w"].shape) + random.random()
            time.sleep(0.001)
        ctx.state["sum"] = ctx.state.get("sum", 0) + model["w"]
        model["w"] += ctx.state["sum"] / 10 + int(next(iter(set("0123456789"))))
        return redpoll.Update(model, samples=1 + ctx.index)

    @app.evaluate
    def evaluate(model, ctx):
        return redpoll.Score(1, {"sum": float(ctx.state["sum"][0])})

    return app


def play(runner, app=None, clients=12, last=3, **options):
    run = Run(app or make_app(), clients, model={"w": np.zeros(4)}, runner=runner, **options)
    return list(run.rounds(last))


def result(rounds):
    return bits(rounds[-1].model), rounds[-1].metrics, rounds[-1].failures


def setups():
    return sorted(map(int, Path("setups").read_text().split()))


def children(cluster):
    return [child for worker in cluster.workers for child in psutil.Process(worker.pid).children()]


def test_the_demo_outlives_a_killed_worker_with_the_same_hash(own):
    options = [DIGITS, "--clients", "10", "--rounds", "40", "--out"]
    command("run", *options, "local")
    arguments = [*REDPOLL, "run", *options, "dask", "--dask", own.client.scheduler.address]
    with started(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        next(line for line in run.stdout if line.startswith("round 10/"))
        own.workers[0].kill()
        assert "has left the cluster" in run.stdout.read()
        assert run.wait() == 0
    assert not any(line["failures"] for line in history("dask"))
    assert (
        Path("dask/model.safetensors").read_bytes() == Path("local/model.safetensors").read_bytes()
    )


def test_workers_with_many_threads_give_the_local_bits_and_set_up_once(shared):
    rounds = play(DaskRunner(shared.client), deadline=60)
    assert [pid for pid in setups() if pid != os.getppid()] == sorted(w.pid for w in shared.workers)
    assert result(rounds) == result(play(LocalRunner()))
    wait_until(lambda: not children(shared))
    wait_until(
        lambda: not shared.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    )


def test_a_run_goes_on_under_another_runner_with_its_clients_state(shared):
    play(DaskRunner(shared.file), last=1, out="run")
    play(LocalRunner(), last=2, out="run")
    assert result(play(DaskRunner(shared.client), last=4, out="run")) == result(play(None, last=4))


def test_a_local_cluster_gives_the_same_bits_though_it_sets_a_hash_seed():
    printed = python("""
        import distributed, numpy as np, redpoll
        app = redpoll.App()

        @app.train
        def train(model, ctx):
            return redpoll.Update(model + hash("text") % 1000 + np.random.random(), 1)

        def show(runner):
            print(next(redpoll.Run(app, 4, model=np.zeros(1), runner=runner).rounds(1)).model[0])

        if __name__ == "__main__":
            show(redpoll.LocalRunner())
            options = {"host": "127.0.0.1", "processes": True, "dashboard_address": "127.0.0.1:0"}
            with distributed.Client(n_workers=1, **options) as client:
                show(redpoll.DaskRunner(client))
                show(redpoll.LocalRunner())
    """)
    assert printed.split() == printed.split()[:1] * 3


def test_the_model_reaches_each_worker_once_a_round_and_updates_wait_there(shared):
    def note_what_is_sent(dask_worker):
        def update_data(data, **options):
            dask_worker.was_sent.extend(data)
            return dask_worker.update_data(data, **options)

        dask_worker.handlers["update_data"], dask_worker.was_sent = update_data, []

    shared.client.run(note_what_is_sent)
    printed = python(f"""
        import numpy as np, psutil, redpoll
        app = redpoll.App()
        app.train(lambda model, ctx: redpoll.Update(model, 1))
        runner = redpoll.DaskRunner({shared.client.scheduler.address!r})
        for clients in (12, 60):
            run = redpoll.Run(app, clients, model=np.zeros(2**20), runner=runner, deadline=99)
            list(run.rounds(2))
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """)
    few, many = (int(kib) / 1024 for kib in printed.split())
    # 48 more updates are 384 MiB.
    assert many < few + 100
    sent = shared.client.run(lambda dask_worker: dask_worker.was_sent)
    assert [len(keys) for keys in sent.values()] == [4, 4]


def test_many_quick_clients_go_in_batches(shared):
    app = redpoll.App()
    app.train(lambda model, ctx: redpoll.Update({"w": model["w"] + ctx.index}, 1))

    def count():
        return sum(shared.client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before = count()
    (round,) = play(DaskRunner(shared.client), app, clients=2001, last=1)
    assert round.model["w"][0] == 1000 and len(round.clients) == 2001
    assert count() - before < 200


def test_losing_every_worker_costs_only_time(own, caplog):
    mark = Path("mark").absolute()

    def stall(ctx):
        if ctx.round == 2 and ctx.index == 5 and not mark.exists():
            mark.write_text(str(os.getpid()))
            time.sleep(600)

    def replace_them():
        wait_until(lambda: mark.exists() and mark.read_text())
        for worker in own.workers:
            worker.kill()
        try:
            wait_until(lambda: "waiting for the cluster to have a worker" in caplog.text)
        finally:
            own.add_worker()

    replacing = threading.Thread(target=replace_them)
    replacing.start()
    rounds = play(DaskRunner(own.client), make_app(stall), quorum=0.25)
    replacing.join()
    assert result(rounds) == result(play(LocalRunner()))
    assert "waiting for the cluster to have a worker" in caplog.text
    assert not is_alive(int(mark.read_text()))


def test_a_worker_that_dies_with_an_update_in_hand_is_not_waited_for(own):
    class DieWhenDone(distributed.WorkerPlugin):
        def setup(self, worker):
            async def get_data(*arguments, **options):
                os.kill(os.getpid(), signal.SIGKILL)

            if worker.address == victim:
                worker.handlers["get_data"] = get_data

    victim = max(own.client.nthreads())
    own.client.register_plugin(DieWhenDone())
    assert result(play(DaskRunner(own.client), deadline=100)) == result(play(LocalRunner()))
    assert len(own.client.nthreads()) == 1


def test_a_frozen_worker_costs_only_time(own):
    run = Run(
        make_app(),
        6,
        model={"w": np.zeros(4)},
        runner=DaskRunner(own.client),
        deadline=3,
        quorum=0.5,
        evaluate_every=0,
    )
    counts = []
    for round in run.rounds(3):
        counts.append(len(round.clients))
        own.workers[0].send_signal(signal.SIGSTOP)
    assert counts == [6, 6, 6]


def test_a_paused_worker_costs_only_time(own):
    def pause(dask_worker):
        dask_worker.periodic_callbacks["memory_monitor"].stop()
        dask_worker.status = distributed.Status.paused

    run = Run(make_app(), 12, model={"w": np.zeros(4)}, runner=DaskRunner(own.client))
    for round in run.rounds(3):
        own.client.run(pause, workers=[min(own.client.nthreads())])
        assert len(round.clients) == 12 and not round.failures


def test_a_worker_without_redpoll_is_named_and_lives_on(own):
    def forget():
        import sys

        sys.modules["redpoll"] = None

    own.client.run(forget)
    with pytest.raises(redpoll.RunError, match=r"(?s)worker tcp://.*Each worker needs Redpoll"):
        play(DaskRunner(own.client))
    assert own.client.submit(abs, -1).result() == 1 and len(own.client.nthreads()) == 2


def test_a_client_that_ends_every_worker_ends_the_run():
    printed = python(
        """
        import dask, distributed, os, time, numpy as np, redpoll
        # A LocalCluster gives up on a worker that happens to be down 15 s after an earlier loss.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
        app = redpoll.App()
        app.train(lambda model, ctx: os.kill(os.getppid(), 9) or time.sleep(60))

        if __name__ == "__main__":
            options = {"host": "127.0.0.1", "processes": True, "dashboard_address": "127.0.0.1:0"}
            with distributed.Client(n_workers=2, **options) as client:
                runner = redpoll.DaskRunner(client)
                next(redpoll.Run(app, 1, model=np.zeros(1), runner=runner).rounds(1))
    """,
        status=1,
    )
    assert "10 workers in a row were lost over one call" in printed


def test_clients_have_the_runs_folder_and_hash_seed(shared, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "5")
    write("data", "7")
    app = redpoll.App()
    app.train(lambda model, ctx: redpoll.Update(model, 1, {"x": hash(Path("data").read_text())}))
    assert result(play(DaskRunner(shared.client), app, 1, 1)) == result(play(None, app, 1, 1))


def test_a_closed_client_is_named(shared):
    client = distributed.Client(scheduler_file=shared.file, set_as_default=False)
    run = Run(make_app(), 4, model={"w": np.zeros(4)}, runner=DaskRunner(client))
    with pytest.raises(redpoll.RunError, match="client is closed"):
        for _ in run.rounds(3):
            client.close()


def test_a_worker_of_another_release_is_named(shared, monkeypatch):
    monkeypatch.setattr("redpoll._native.VERSION", "0.0.1")
    with pytest.raises(redpoll.RunError, match=r"worker tcp://.* the run has Redpoll 0\.0\.1"):
        play(DaskRunner(shared.client))


def test_devices_and_threads_reach_the_clients(shared):
    app = redpoll.App()

    @app.train
    def train(model, ctx):
        return redpoll.Update(model, 1, {ctx.device: int(os.environ["OMP_NUM_THREADS"])})

    (round,) = play(DaskRunner(shared.client, 3, ["a", "b"]), app, last=1, deadline=60)
    assert round.metrics == {"train.a": 3, "train.b": 3}


def test_a_killed_run_leaves_no_process_on_the_workers(shared):
    write(
        "app.py",
        f"""
        import pathlib, time, numpy, redpoll
        app = redpoll.App()
        app.init(lambda ctx: numpy.zeros(1))
        busy = pathlib.Path({os.path.abspath("busy")!r})
        app.train(lambda model, ctx: busy.touch() or time.sleep(600))
    """,
    )
    arguments = ["run", "app.py", "--clients", "4", "--rounds", "1", "--dask", shared.file]
    with started([*REDPOLL, *arguments]) as run:
        wait_until(Path("busy").exists)
        run.kill()
        assert run.wait(20) == -signal.SIGKILL
    wait_until(lambda: not children(shared))


def test_workers_need_no_copy_of_the_apps_file(shared):
    os.mkdir("here")
    write(
        "here/app.py",
        """
        import os, numpy, redpoll
        app = redpoll.App()
        app.init(lambda ctx: numpy.zeros(1))
        app.train(lambda model, ctx: redpoll.Update(model, 1, {"at_home": "/here/" in __file__}))
    """,
    )
    printed = python(f"""
        import os, redpoll, redpoll._loading, redpoll._dask.link as link
        app, read = redpoll._loading.app("here/app.py"), link._program
        link._program = lambda payload: (read(payload), os.remove("here/app.py"))[0]
        runner = redpoll.DaskRunner({str(shared.file)!r})
        print(next(redpoll.Run(app, 2, runner=runner).rounds(1)).metrics)
    """)
    assert printed == "{'train.at_home': 0.0}\n"


def test_a_package_and_a_script_with_child_processes(shared):
    make_package()
    command("run", "study/trial/app.py", "--clients=2", "--rounds=1", "--dask", shared.file)
    assert redpoll.load("runs/app/model.safetensors")["0"] == 2 + 3 + 5
    runner = f"redpoll.DaskRunner({str(shared.file)!r})"
    assert python(POOLS + RUN.replace("None", runner)) == POOLS_PRINT


def test_a_flower_project(shared):
    flags = [
        project(CLIENT, SERVER.format("FedProx(proximal_mu=0.5)")),
        "--clients=2",
        "--rounds=2",
    ]
    command("run", *flags, "--dask", shared.file)
    assert redpoll.load("runs/my project/model.safetensors")["0"] == 2 * 1.5


@pytest.mark.parametrize(("given", "result"), [("study/trial/app.py", 10), ("my project", 1)])
def test_workers_need_no_copy_of_a_package_or_a_project(shared, given, result):
    make_package(), project(CLIENT, "")
    printed = python(f"""
        import shutil, numpy, redpoll, redpoll._loading, redpoll._dask.link as link
        app, read = redpoll._loading.app({given!r}), link._program
        link._program = lambda payload: (read(payload), shutil.rmtree({given!r}.split("/")[0]))[0]
        runner = redpoll.DaskRunner({str(shared.file)!r})
        print(next(redpoll.Run(app, 1, model=numpy.zeros(1), runner=runner).rounds(1)).model[0])
    """)
    assert float(printed.split()[-1]) == result


def test_a_lost_scheduler_ends_the_run_with_an_error(own):
    run = Run(make_app(), 4, model={"w": np.zeros(4)}, runner=DaskRunner(own.client))
    with pytest.raises(redpoll.RunError, match="scheduler"):
        for _ in run.rounds(10**6):
            own.scheduler.kill()


def test_bad_settings_are_named():
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        DaskRunner(None)
    options = ["run", DIGITS, "--clients", "2", "--rounds", "1", "--dask"]
    assert "cannot be used with" in command(*options, "x", "--workers", "2", status=2)
    environment = {**os.environ, "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
    address = f"127.0.0.1:{free_port()}"
    printed = command(*options, address, status=1, env=environment)
    assert f"error: cannot reach a Dask scheduler at {address}" in printed
    assert "no such file" in command(*options, "scheduler.json", status=1)
