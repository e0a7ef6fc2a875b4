"""Training on a manager's workers: who takes part, and what leaves a site."""

import hashlib
import json
import math
import os
import pty
import re
import shlex
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import redpoll
from clients import APP, began, held, is_as_simulated
from fleets import Fleet, token_of
from helpers import REDPOLL, ROOT, bits, command, history, started, wait_until, write
from redpoll._loading import app as load_app


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_two_commands_give_the_bits_of_a_simulation(fleet):
    flags = [
        "--clients=3",
        "--rounds=4",
        "--fraction=0.7",
        "--strategy=fedadam",
        "--config=size=400000",
    ]
    run = fleet.run(*flags)
    pasted = shlex.split(run.says("redpoll (worker .*)")[1])
    workers = [fleet.start(*pasted, "--name", name, "--once") for name in "201"]
    run.ends(0)
    assert all("the run has ended" in worker.ends(0) for worker in workers)
    assert is_as_simulated(*flags)
    assert token_of(fleet.join) not in run.log
    assert not list(Path("out/resume").glob("scratch/*"))


def test_a_terminal_gets_the_url_itself(fleet):
    ours, theirs = pty.openpty()
    flags = ["--listen=127.0.0.1:0", "--clients=1", "--rounds=1", "--out=out"]
    with started([*REDPOLL, "run", "app.py", *flags], stdout=theirs) as run:
        os.close(theirs)
        with open(ours) as screen:
            line = next(line for line in screen if "--join" in line)
            assert Path("out/join.url").read_text() in line
            fleet.start(*line.split()[1:])
            assert run.wait(60) == 0


def test_from_python(fleet):
    app, runner = load_app("app.py"), redpoll.FleetRunner.listen("127.0.0.1:0")
    with pytest.raises(redpoll.BadValue, match="no manager until"):
        runner.map("echo", [1])
    first = redpoll.Run(app, ["a", "b"], out="out", runner=runner)
    for name in "ab":
        fleet.worker(name, url="out/join.url")
    assert [r.clients for r in first.rounds(2)] == [["a", "b"]] * 2
    assert runner.map("echo", [1, 2]) == [1, 2]
    # As when a notebook's cell is run again, and in a sweep.
    again = redpoll.Run(
        app, ["a", "b"], out="out", runner=redpoll.FleetRunner.listen("127.0.0.1:0")
    )
    assert [r.metrics["train.calls"] for r in again.rounds(3)] == [3]
    assert len(list(redpoll.Run(app, 2, out="next", seed=1, runner=runner).rounds(1))) == 1
    assert Path("next/join.url").read_text() == Path("out/join.url").read_text()


@pytest.mark.slow
def test_runs_share_a_manager_and_its_workers(fleet):
    fleet.start_manager()
    write("other.py", "import redpoll; app = redpoll.App(); app.function(print)")
    idle = [
        fleet.worker("0", app="other.py"),
        fleet.worker("1", env={**os.environ, "VERSION": "2"}),
    ]
    count = "--set=in_setup=open('setups', 'a').write('.')"
    for name in "ab":
        fleet.worker(name, count)
    flags = ["--rounds=20", "--config=in_train=time.sleep(0.1)"]
    runs = [
        fleet.start(
            "run",
            "app.py",
            "--manager",
            fleet.admin,
            "--clients=2",
            *flags,
            f"--seed={n}",
            f"--out={n}",
        )
        for n in "78"
    ]
    for n, run in zip("78", runs, strict=True):
        run.ends(0)
        assert is_as_simulated("--clients=a,b", "--rounds=20", f"--seed={n}", out=n)
    assert len(Path("setups").read_text()) <= 10
    assert all(worker.popen.poll() is None for worker in idle)
    wait_until(lambda: not fleet.connect().summary()["leases"])


@pytest.mark.slow
def test_a_run_holds_no_worker_while_it_waits(fleet):
    fleet.start_manager().worker("a")
    run = fleet.start("run", "app.py", "--manager", fleet.admin, "--clients=a,b", "--rounds=1")
    run.says(r"waiting for b to join at 127.0.0.1:\d+ \(joined: a\)")
    with fleet.connect().request("a", timeout=10) as worker:
        assert worker.get_function("echo")(1) == 1
    fleet.worker("b")
    run.ends(0)


@pytest.mark.slow
def test_a_manager_that_cannot_be_used(fleet):
    flags = ["run", "app.py", "--clients=1", "--rounds=1", "--manager"]
    fleet.start_manager()
    assert "join token can't lease" in command(*flags, fleet.join, status=1)
    fleet.manager.kill()
    assert "error: cannot reach 127.0.0.1" in command(*flags, fleet.admin, status=1)


def test_another_version_is_turned_away(fleet):
    run = fleet.run("--clients=1", "--rounds=1")
    words = """turned away: its app has version "2", and the run's has "1\""""
    assert words in fleet.worker("old", env={**os.environ, "VERSION": "2"}).ends(1)
    run.says(words)
    fleet.worker("new")
    run.ends(0)
    assert history("out")[0]["clients"] == ["new"]


def test_an_edited_app_is_loaded_for_the_next_run(fleet):
    run = fleet.run("--clients=1", "--rounds=1")
    fleet.worker("a")
    run.ends(0)
    write("app.py", APP.replace('"VERSION", "1"', '"VERSION", "2"').replace('"x", 0', '"x", 5'))
    fleet.run("--clients=1", "--rounds=2").ends(0)
    assert [line["metrics"]["train.x"] for line in history("out")] == [0, 5]


def test_a_hospital(fleet):
    run = fleet.run("--clients=north,south", "--rounds=2", "--quorum=0.5", "--config=x=1")
    hold = held("north-2")
    flags = ["--train-only", "--audit=audit.jsonl", "--save-model=final.npz", "--once"]
    north = fleet.worker("north", *flags, "--set=path=/srv/secret")
    fleet.worker("south", "--audit=south.jsonl", "--set=in_train=dict()['a patient']")
    stranger = fleet.worker("west", "--save-model=stolen.npz", "--once", "--audit=west.jsonl")
    began("north-2")
    hold.unlink()
    for process in (run, north, stranger):
        process.ends(0)
    assert bits(redpoll.load("final.npz")) == bits(redpoll.load("out/model.safetensors"))
    assert not Path("stolen.npz").exists()
    assert {line["message"] for line in lines("west.jsonl")} == {"join", "welcome", "end"}

    sent = [line for line in lines("audit.jsonl") if line["message"] in ("train", "evaluate")]
    assert [(x["message"], x["round"]) for x in sent] == [
        (m, n) for n in (1, 2) for m in ("train", "evaluate")
    ]
    assert sent[0]["content"] == {
        "score": {"samples": 1, "metrics": {"calls": 1, "round": 1, "x": 1}},
        "model": {"w": "<float32 [3]>"},
        "saved": True,
        "stamped": True,
    }
    assert all(re.fullmatch("[0-9a-f]{64}", line["sha256"]) and line["bytes"] for line in sent)
    assert {x["failure"]["type"] for x in lines("south.jsonl") if "failure" in x} == {"KeyError"}
    for path in ("audit.jsonl", "south.jsonl", "out/rounds.jsonl"):
        assert not re.search("secret(?!-seed)|patient", Path(path).read_text())


@pytest.mark.slow
def test_a_run_says_when_it_moves_to_or_from_real_workers(fleet):
    simulate = ["run", "app.py", "--clients=1", "--out=out"]
    assert "this folder" not in command(*simulate, "--rounds=1")
    run = fleet.run("--clients=1", "--rounds=2")
    fleet.worker("a")
    assert "was simulated, and goes on with real workers" in run.ends(0)
    assert "goes on as a simulation" in command(*simulate, "--rounds=3", status=1)
    assert "nothing to train" in command(*simulate, "--rounds=2")


def test_train_only_refuses_all_else(fleet):
    fleet.start_manager().worker("a", "--train-only", "--kind=pi")
    with fleet.connect().request("a") as worker:
        assert worker.functions == []
        for deed in [
            lambda: worker.upload(b"x", "f"),
            lambda: worker.download("f"),
            worker.listdir,
            lambda: worker.remove("f"),
            lambda: worker.load_module("f.py"),
            lambda: worker.get_function("echo"),
        ]:
            with pytest.raises(redpoll.AccessDenied, match="only trains"):
                deed()
    runner = redpoll.FleetRunner(fleet.admin)
    with pytest.raises(redpoll.AccessDenied):
        runner.map("echo", [1], on="a")
    fleet.worker("b", "--kind=pi")
    for on in (None, "pi"):
        assert runner.map("echo", range(20), on=on) == list(range(20))


def test_the_audit_has_files_and_calls_and_nothing_goes_without_it(fleet):
    fleet.start_manager().worker("a", "--audit=audit.jsonl")
    with fleet.connect().request("a") as worker:
        worker.upload(b"content", "f")
        worker.download("f")
        worker.get_function("echo")([1, "two"])
    *_, download, _, call = lines("audit.jsonl")
    assert download["sha256"] == hashlib.sha256(b"content").hexdigest()
    assert (call["function"], call["content"]) == ("echo", [1, "two"])
    assert "No space left" in fleet.worker("b", "--audit=/dev/full", waits=False).ends(1)
    assert "worker b" not in fleet.manager.log


@pytest.mark.slow
def test_a_site_that_missed_the_end_gets_the_model_later(fleet):
    flags = ["--clients=a,b", "--rounds=1", "--quorum=0.5"]
    run = fleet.run(*flags)
    fleet.worker("a")
    assert "b did not hear the end" in run.ends(0)
    assert "cannot tell which format" in fleet.worker("b", "--save-model=x", waits=False).ends(1)
    late = fleet.worker("b", "--once", "--save-model=final.safetensors", waits=False)
    late.says("trying again")
    fleet.run(*flags).ends(0)
    late.ends(0)
    assert bits(redpoll.load("final.safetensors")) == bits(redpoll.load("out/model.safetensors"))
    assert len(history("out")) == 1


@pytest.mark.slow
def test_a_fleet_that_keeps_changing(fleet):
    note = "--config=in_train=open('places', 'a').write(f'{ctx.client}{ctx.index}/{ctx.clients} ')"
    flags = [
        "--clients=2+",
        "--rounds=9999",
        "--interval=0.3",
        "--deadline=2",
        "--retries=inf",
        note,
    ]
    run = fleet.run(*flags)
    a = fleet.worker("a")
    run.says("1 of 2 have joined")
    fleet.worker("b")

    def comes_to(*names):
        seen = len(history("out")) if Path("out/rounds.jsonl").exists() else 0
        run.says(f"round {seen + 1}/")
        wait_until(lambda: history("out")[-1]["clients"] == list(names))

    comes_to("a", "b")
    fleet.worker("c")
    comes_to("a", "b", "c")
    a.kill()
    comes_to("b", "c")
    run.kill().start()
    a.start()
    comes_to("a", "b", "c")
    run.kill()
    rounds = history("out")
    assert set(Path("places").read_text().split()) == {"a0/2", "b1/2", "a0/3", "b1/3", "c2/3"}
    starts = [line["time"] - line["seconds"] for line in rounds]
    assert min(b - a for a, b in pairwise(starts)) > 0.29
    calls = [x["client_metrics"]["a"]["train.calls"] for x in rounds if "a" in x["clients"]]
    assert calls == list(range(1, len(calls) + 1))


@pytest.mark.slow
def test_a_retry_takes_other_online_clients(fleet):
    hold = held("b-1")
    run = fleet.run(
        "--clients=2+", "--rounds=1", "--deadline=3", "--retries=inf", "--evaluate-every=0"
    )
    fleet.worker("a"), fleet.worker("b")
    began("b-1")
    fleet.worker("c")
    assert "round 1 is tried again" in run.ends(0)
    [line] = history("out")
    assert line["clients"] == ["a", "c"] and "deadline" in line["failures"]["b"] and hold.exists()


def test_the_new_settings_in_a_simulation():
    app, calls = redpoll.App(), []

    @app.train
    def train(model, ctx):
        calls.append(time.monotonic())
        if len(calls) > 6:
            return model + ctx.index, [1, 10**9][ctx.index]

    settings = {"max_samples": 3, "retries": math.inf, "runner": redpoll.LocalRunner(0)}
    [r] = redpoll.Run(app, redpoll.Online(2), model=np.zeros(1), **settings).rounds(1)
    assert (r.model, r.samples) == (0.75, 4)
    assert calls[6] - calls[5] > 0.2


@pytest.mark.slow
def test_memory_and_disk_stay_flat(fleet):
    import psutil

    run = fleet.run("--clients=2+", "--rounds=1001", "--config=size=30000")
    processes = [run, fleet.worker("a"), fleet.worker("b")]

    def footprint(round):
        hold = held(f"a-{round}")
        wait_until(Path(f"b-{round}.began").exists, 200), began(f"a-{round}"), time.sleep(0.5)
        files = [*Path("out").rglob("*"), *Path(".redpoll").rglob("*")]
        own = [psutil.Process(process.popen.pid) for process in processes]
        found = [len(files), *(p.num_fds() for p in own)], [p.memory_info().rss for p in own]
        hold.unlink()
        return found

    held("a-1000")
    (counts, memory), (counts_later, memory_later) = footprint(300), footprint(1000)
    assert counts_later == counts
    assert max(b - a for a, b in zip(memory, memory_later, strict=True)) < 8 << 20


@pytest.mark.slow
def test_pytorch_with_batch_norm_and_a_killed_coordinator(fleet):
    app = ROOT / "examples/fashion/app.py"
    flags = ["--clients=3", "--rounds=4", "--config=images=6000"]
    run = fleet.run(*flags, app=app)
    for name in "012":
        fleet.worker(name, "--threads=1", app=app, waits=False)
    run.says("round 2/", 200)
    assert len(history("out")) < 4
    assert "going on after round" in run.kill().start().ends(0, 200)
    assert is_as_simulated(*flags, app=app)
    assert history("out")[-1]["metrics"]["test.accuracy"] > 0.7
    assert redpoll.load("out/model.safetensors")["1.num_batches_tracked"] > 0
