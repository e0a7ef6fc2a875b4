"""Training with no server: real workers, that share only a store with the run."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import redpoll
from clients import APP, began, held, is_as_simulated
from helpers import REDPOLL, ROOT, command, history, is_alive, started, wait_until, write
from servers import Directory, free_port


class Site(contextlib.ExitStack):
    """Starts the processes of one test, each with a log."""

    def __init__(self, url):
        super().__init__()
        self.url, self.app = url, write("app.py", APP)

    def start(self, log, verb, *flags, **options):
        output = self.enter_context(open(f"{log}.log", "a"))  # noqa: SIM115
        arguments = [*REDPOLL, verb, self.app, "--store", self.url, *flags]
        return self.enter_context(started(arguments, stdout=output, stderr=output, **options))

    def worker(self, name, *flags, **options):
        return self.start(name, "worker", "--name", name, "--threads=1", *flags, **options)

    def workers(self, names, *flags):
        workers = [self.worker(name, *flags) for name in names]
        for name in names:
            logged(name, "has joined")
        return workers

    def run(self, *flags):
        return self.start("run", "run", "--out=out", *flags)

    def play(self, *flags, status=0):
        assert self.run(*flags).wait(120) == status, log("run")
        return log("run")

    def is_as_simulated(self, *flags):
        return is_as_simulated(*flags, app=self.app)


def log(name):
    return Path(f"{name}.log").read_text()


def logged(name, words):
    wait_until(lambda: words in log(name))


@pytest.fixture
def site(store):
    with Site(store.url) as site:
        yield site


@pytest.fixture
def folder():
    with Site("store") as site:
        yield site


@pytest.mark.slow
def test_the_demo_gives_the_local_runners_hash(site):
    site.app, flags = ROOT / "examples/digits/app.py", ["--clients=10", "--rounds=40"]
    workers = [site.worker(str(n), "--once") for n in range(10)]
    site.play(*flags)
    assert [worker.wait(60) for worker in workers] == [0] * 10
    assert site.is_as_simulated(*flags)


@pytest.mark.slow
def test_any_process_may_be_killed(site):
    flags = ["--clients=a,b", "--rounds=6", "--strategy=fedadam", "--config=size=300000"]
    holds = [held("a-2"), held("b-4")]
    run = site.run(*flags)
    logged("run", "waiting for a, b to join")
    a, b = site.worker("a", "--once"), site.worker("b", "--once")
    child = began("a-2")
    a.kill()
    a.wait()
    wait_until(lambda: not is_alive(child))
    logged("run", "waiting for a to join")
    holds[0].unlink()
    a = site.worker("a", "--once")
    began("b-4")
    # By then a has saved the state of a round that will be done again.
    wait_until(lambda: log("a").count("train took") == 4)
    run.kill()
    run.wait()
    holds[1].unlink()
    site.play(*flags)
    assert (a.wait(60), b.wait(60)) == (0, 0)
    assert [line["metrics"]["train.calls"] for line in history("out")] == [1, 2, 3, 4, 5, 6]
    assert site.is_as_simulated(*flags)


def test_redis_may_be_restarted_empty(server):
    with Site(server.url) as site:
        flags, hold = ["--clients=a,b", "--rounds=4", "--config=size=300000"], held("a-2")
        site.workers("ab")
        run = site.run(*flags)
        began("a-2")
        server.kill()
        hold.unlink()
        logged("run", "can't be reached")
        server.start()
        assert run.wait(60) == 0
        assert not any(line["failures"] for line in history("out"))
        assert site.is_as_simulated(*flags)


def test_evicted_chunks_are_sent_again(server):
    with Site(server.url) as site:
        flags = ["--clients=a", "--rounds=2", "--config=size=300000"]
        run, hold = site.run(*flags), held("a-2")
        logged("run", "waiting for a")
        server.client.delete(server.chunks()[0])
        site.worker("a")
        began("a-2")
        run.send_signal(signal.SIGSTOP)
        before = set(server.chunks())
        hold.unlink()
        wait_until(lambda: server.client.keys("*replies*heads"))
        server.client.delete((set(server.chunks()) - before).pop())
        run.send_signal(signal.SIGCONT)
        assert run.wait(60) == 0
        assert "evicted" in log("a") and "evicted" in log("run")
        assert site.is_as_simulated(*flags)


@pytest.mark.slow
def test_a_full_redis_stops_the_run_with_its_cause(server):
    server.client.config_set("maxmemory", "20mb")
    with Site(server.url) as site:
        site.workers("a")
        for size in (3_000_000, 9_000_000):
            site.play("--clients=a", "--rounds=1", f"--config=size={size}", status=1)
            assert "is full" in log("run")
            Path("run.log").unlink()
        site.play("--clients=a", "--rounds=1")


@pytest.mark.slow
def test_a_late_update_never_enters_a_later_round(site):
    hold = held("b-1")
    _, b = site.workers("ab")
    run = site.run(
        "--clients=a,b", "--rounds=3", "--quorum=0.5", "--deadline=3", "--evaluate-every=0"
    )
    began("b-1")
    later = held("a-2")
    b.send_signal(signal.SIGSTOP)
    hold.unlink()
    began("a-2")
    b.send_signal(signal.SIGCONT)
    later.unlink()
    assert run.wait(60) == 0
    first, *rest = history("out")
    assert first["clients"] == ["a"] and "missed the deadline of 3 s" in first["failures"]["b"]
    for line in rest:
        own = line["client_metrics"]["b"]
        assert (own["train.round"], own["train.calls"]) == (line["round"], line["round"] - 1)


@pytest.mark.slow
def test_a_worker_whose_setup_outlasts_the_deadline_comes_back(folder):
    held("b-2")
    folder.worker("a", "--set=in_train=time.sleep(0.2)")
    folder.worker("b", "--set=in_setup=time.sleep(1.5)")
    flags = ["--clients=2", "--rounds=12", "--quorum=0.5", "--deadline=1", "--evaluate-every=0"]
    folder.play(*flags)
    clients = [line["clients"] for line in history("out")]
    assert clients[1] == ["a"] and ["a", "b"] in clients[2:]


def test_a_resumed_run_gets_the_mended_app(folder):
    write("app.py", APP.replace("ctx.index + 1", "[1, 1][ctx.round]"))
    folder.workers("a")
    assert "IndexError" in folder.play("--clients=a", "--rounds=2", status=1)
    write("app.py", APP)
    folder.play("--clients=a", "--rounds=2")


@pytest.mark.parametrize("part", ["heads", "bodies", "expiry"])
@pytest.mark.slow
def test_a_run_outlasts_the_eviction_of_an_index(server, part):
    with Site(server.url) as site:
        hold, _ = held("a-2"), site.workers("a")
        run = site.run("--clients=a,b", "--rounds=3")
        logged("run", "waiting for b")
        server.client.delete(*server.client.keys(f"*:{part}"))
        site.worker("b")
        began("a-2")
        server.client.delete(*server.client.keys(f"*:{part}"))
        hold.unlink()
        assert run.wait(60) == 0, log("run")
        assert site.is_as_simulated("--clients=a,b", "--rounds=3")


@pytest.mark.slow
def test_a_quorum_goes_on_without_the_lost(site):
    held("b-2")
    _, b = site.workers("ab")
    run = site.run("--clients=a,b,never", "--rounds=3", "--quorum=0.3")
    began("b-2")
    b.kill()
    b.wait()
    assert run.wait(60) == 0
    assert [line["clients"] for line in history("out")] == [["a", "b"], ["a"], ["a"]]
    assert "not there" in history("out")[1]["failures"]["b"]


@pytest.mark.slow
def test_a_device_that_vanishes_loses_its_name_after_a_while(folder):
    [old] = folder.workers("a")
    old.send_signal(signal.SIGSTOP)
    folder.worker("a", "--dir=other")
    folder.play("--clients=a", "--rounds=1")
    old.send_signal(signal.SIGCONT)
    assert old.wait(60) == 1 and "the name a is in use" in log("a")


@pytest.mark.slow
def test_nobody_is_waited_for_in_vain(folder):
    folder.worker("a", "--set=in_train=1/0")
    logged("a", "has joined")
    printed = folder.play("--clients=a,b", "--rounds=1", status=1)
    assert "ZeroDivisionError" in printed and "client b: its worker is not there" in printed
    printed = folder.play("--clients=b", "--rounds=1", "--deadline=1", status=1)
    assert "missed the deadline of 1 s: its worker is not there" in printed


@pytest.mark.slow
def test_the_store_does_not_grow(site, store):
    site.workers("ab")
    app = redpoll.App()
    app.train(print)
    app.evaluate(print)
    model, runner = {"w": np.zeros(300_000, np.float32)}, redpoll.StoreRunner(store.url)
    run = redpoll.Run(app, 2, model=model, runner=runner)
    sizes = [store.footprint() for _ in run.rounds(40)]
    assert max(count for count, _ in sizes) < 25 and max(size for _, size in sizes) < 2e6
    assert store.footprint()[1] < 10_000
    assert Directory(Path(".redpoll")).footprint()[0] < 15


@pytest.mark.slow
def test_a_count_takes_the_first_to_join_and_keeps_them(folder):
    workers = {name: folder.workers([name])[0] for name in ("pi 10", "pi 9", "a")}
    folder.play("--clients=2", "--rounds=1")
    workers["pi 9"].kill()
    run = folder.run("--clients=2", "--rounds=2")
    logged("run", "waiting for pi 9 to join")
    assert "(joined: a, pi 10)" in log("run")
    folder.worker("pi 9")
    assert run.wait(60) == 0
    folder.play("--clients=3", "--rounds=3")
    clients = [line["clients"] for line in history("out")]
    assert clients == [["pi 9", "pi 10"], ["pi 9", "pi 10"], ["a", "pi 9", "pi 10"]]
    assert history("out")[2]["client_metrics"]["pi 9"]["train.calls"] == 3


def test_a_worker_serves_run_after_run_and_keeps_their_state_apart(folder):
    folder.workers(
        ["é:*{}"], "--set", "x=7", "--device=mps", "--set=in_train=assert ctx.device=='mps'"
    )
    for out, last in [("one", 2), ("two", 1), ("one", 3)]:
        flags = ["--clients=1", f"--rounds={last}", "--config=x=1", "--out", out]
        command("run", "app.py", "--store=store", *flags)
        metrics = history(out)[-1]["metrics"]
        assert (metrics["train.calls"], metrics["train.x"]) == (last, 7)
    [home] = Path(".redpoll").iterdir()
    (home / "state").rename("moved")
    flags = ["--clients=1", "--rounds=4", "--out=one"]
    assert "StateIsLost" in command("run", "app.py", "--store=store", *flags, status=1)


def test_only_a_failures_type_leaves_the_device(folder):
    leak = "raise KeyError('patient ' + 'Smith')"
    folder.worker("raises", f"--set=in_train={leak}")
    folder.worker("in setup", f"--set=in_setup={leak}")
    folder.worker("crashes", "--set=in_train=os.abort()")
    folder.worker("tells", f"--set=in_train={leak.replace('Smith', 'Jones')}", "--send-tracebacks")
    folder.worker("works")
    folder.play("--clients=5", "--rounds=1", "--quorum=0.2", "--evaluate-every=0")
    failures = history("out")[0]["failures"]
    assert failures["raises"] == "train raised KeyError; the worker's log has more"
    assert failures["in setup"].startswith("setup raised KeyError;")
    assert "crashed twice" in failures["crashes"] and "app.py" not in failures["crashes"]
    assert "patient Jones" in failures["tells"] and "Smith" not in log("run")
    assert "patient Smith" in log("raises") and "app.py" in log("crashes")


def test_another_version_is_turned_away(folder):
    run = folder.run("--clients=a", "--rounds=1")
    assert folder.worker("a", env={**os.environ, "VERSION": "2"}).wait(60) == 1
    words = """turned away: its app has version "2", and the run's has "1\""""
    assert words in log("a")
    logged("run", words)
    folder.worker("a")
    assert run.wait(60) == 0


@pytest.mark.slow
def test_a_name_a_dir_and_a_store_have_one_user_each(site):
    site.workers("a")
    assert site.worker("a").wait(60) == 1 and "is in use by another worker" in log("a")
    assert site.worker("a", "--dir=other").wait(60) == 1 and "the name a is in use" in log("a")
    first = site.run("--clients=2", "--rounds=1")
    logged("run", "1 of 2 have joined")
    flags = ["--clients=1", "--rounds=1", "--store", site.url]
    assert "another run is using" in command("run", "app.py", *flags, status=1)
    site.worker("b")
    assert first.wait(60) == 0


def test_ctrl_c_stops_each_at_once_and_the_run_goes_on_later(folder):
    hold = held("a-2")
    [worker], run = folder.workers("a", "--once"), folder.run("--clients=a", "--rounds=2")
    began("a-2")
    run.send_signal(signal.SIGINT)
    assert run.wait(20) == 130
    time.sleep(0.5)
    assert worker.poll() is None
    worker.send_signal(signal.SIGINT)
    assert worker.wait(20) == 130
    assert Directory(Path("store")).footprint() == (0, 0)
    hold.unlink()
    folder.worker("a")
    assert "going on after round 1" in folder.play("--clients=a", "--rounds=2")


def test_a_worker_that_cannot_start_says_why():
    write("app.py", APP)
    write("broken.py", "import nothing_here")
    for flags, words in [
        (["missing.py", "--store=s"], "cannot open missing.py"),
        (["broken.py", "--store=s"], "No module named 'nothing_here'"),
        (["app.py", f"--store=redis://127.0.0.1:{free_port()}"], "can't be reached"),
        (["app.py", "--store=s", "--name="], "name takes from 1"),
    ]:
        assert words in command("worker", *flags, status=1)
    flags = ["--clients=1", "--rounds=1", "--store=s", "--workers=2"]
    assert "cannot be used with" in command("run", "app.py", *flags, status=2)


def test_a_name_is_no_path():
    write("app.py", APP)
    arguments = [sys.executable, "-m", "redpoll", "worker", "app.py", "--store=s", "--once"]
    with started([*arguments, "--name=../x"]):
        wait_until(lambda: list(Path("s").rglob("*.value")))
    assert not Path("x").exists() and len(list(Path(".redpoll").iterdir())) == 1
