"""Transfers go on from where they were cut, and nothing travels or trains twice."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import redpoll
from fleets import Fleet, Relay
from helpers import bits, command, history, is_alive, wait_until
from servers import free_port
from wire import Peer, message

pytestmark = pytest.mark.slow

SIZE = 4_000_000
APP = """
    import os, time
    from pathlib import Path
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.random.randn(1_000_000).astype("f")})
    app.evaluate(lambda model, ctx: redpoll.Score(1, {"sum": model["w"].sum()}))

    @app.train
    def train(model, ctx):
        with open("trained", "a") as log:
            print(os.getpid(), file=log)
        while Path("hold").exists():
            time.sleep(0.01)
        time.sleep(ctx.config.get("seconds", 0))
        if ctx.config.get("fails"):
            raise KeyError("no such patient")
        if ctx.config.get("differs"):
            return {"w": np.full_like(model["w"], os.getpid())}, 1
        return {"w": model["w"] + np.random.randn(1_000_000).astype("f")}, 1
"""
FLAGS = ["--clients=a", "--evaluate-every=0"]


def trainings():
    return Path("trained").read_text().split() if Path("trained").exists() else []


def slow_line(fleet, port=None, **limits):
    line = fleet.enter_context(Relay(port or fleet.port, delay=0.005, rate=4e6))
    line.limits = limits
    return line


def is_the_final_model(path):
    return bits(redpoll.load(path)) == bits(redpoll.load("out/model.safetensors"))


def simulated(*flags):
    command("run", "app.py", "--workers=0", "-o=simulated", *flags)
    return bits(redpoll.load("simulated/model.safetensors"))


@pytest.mark.parametrize("way", ["direct", "manager", "proxy", "the run's own line", "listener"])
def test_a_round_ends_on_a_line_that_is_cut_before_anything_gets_through(way):
    flags = [*FLAGS, "--rounds=1", "--config=seconds=1.5"]
    with Fleet(app=APP) as fleet:
        if way == "direct":
            run = fleet.run(*flags)
            line = slow_line(fleet)
            fleet.worker("a", f"--via={line.address}", "--save-model=a.safetensors")
        elif way == "listener":
            url = fleet.listener("a", "--save-model=a.safetensors")
            line = slow_line(fleet, int(url.read_text().split(":")[2].split("/")[0]))
            run = fleet.start(
                "run", "app.py", *flags, "-o=out", "--manager", url, "--via", line.address
            )
        else:
            port = fleet.start_manager().port
            if way == "proxy":
                port = free_port()
                fleet.start("proxy", f"--listen=127.0.0.1:{port}", f"--to=127.0.0.1:{fleet.port}")
            line = slow_line(fleet, port)
            own, workers = [[f"--via={line.address}"], []][:: 1 if "own" in way else -1]
            fleet.worker("a", *workers, "--save-model=a.safetensors")
            run = fleet.start("run", "app.py", *flags, "-o=out", "--manager", fleet.admin, *own)
        # Each of the three transfers takes a second.
        line.cut_every(0.6)
        run.ends(0, 120)
    assert len(trainings()) == 1 and sum(line.carried.values()) < 1.5 * 3 * SIZE
    [expected, *found] = (
        simulated(*flags),
        *map(redpoll.load, ["out/model.safetensors", "a.safetensors"]),
    )
    assert [bits(x) for x in found] == [expected] * 2


def test_a_worker_is_sent_no_model_that_it_has():
    flags = ["--clients=a", "--rounds=3"]
    with Fleet(app=APP) as fleet:
        Path("hold").touch()
        run = fleet.run(*flags)
        line = fleet.enter_context(Relay(fleet.port))
        fleet.worker("a", f"--via={line.address}", "--save-model=a.safetensors")
        # Not by a new coordinator, not for the training after an evaluation, and not at the end.
        wait_until(trainings), run.kill().start()
        wait_until(lambda: len(trainings()) == 2), Path("hold").unlink()
        run.ends(0)
    assert 4 * SIZE < line.carried["down"] < 4.05 * SIZE
    assert [x["bytes_down"] for x in history("out")] == [SIZE] * 3
    assert bits(redpoll.load("a.safetensors")) == simulated(*flags)


EXPORT = """
    @app.export
    def export(model, folder, ctx):
        redpoll.save(model, folder / "model.safetensors")
        while os.environ.get("IS_WORKER") and not Path("release").exists():
            Path("exporting").touch()
            time.sleep(0.01)
"""


def test_the_final_model_travels_once_if_the_line_is_cut_while_it_is_saved():
    with Fleet(app=APP + EXPORT) as fleet:
        run = fleet.run(*FLAGS, "--rounds=1")
        line = fleet.enter_context(Relay(fleet.port))
        flags = [f"--via={line.address}", "--save-model=final"]
        fleet.worker("a", *flags, env=os.environ | {"IS_WORKER": "1"})
        wait_until(Path("exporting").exists), line.cut(), Path("release").touch()
        assert "did not hear the end" not in run.ends(0)
    assert 2 * SIZE < line.carried["down"] < 2.05 * SIZE
    assert is_the_final_model("final/model.safetensors")


def test_a_long_download_of_the_final_model_outlasts_a_cut():
    with Fleet(app=APP) as fleet:
        run = fleet.run(*FLAGS, "--rounds=1")
        line = slow_line(fleet, down=1.5 * SIZE)
        worker = fleet.worker("a", f"--via={line.address}", "--save-model=a.safetensors")
        run.says("waiting for workers to take the final model")
        line.port = free_port()
        line.cut(), worker.says("trying again"), time.sleep(1)
        line.port = fleet.port
        assert "did not hear the end" not in run.ends(0)
    assert line.carried["down"] < 2.2 * SIZE and is_the_final_model("a.safetensors")


@pytest.mark.parametrize("trouble", ["a cut", "an interrupt"])
def test_a_site_hands_the_final_model_on_despite(trouble):
    with Fleet(app=APP) as fleet:
        run = fleet.run(*FLAGS, "--rounds=1")
        outer = fleet.enter_context(Relay(fleet.port))
        flags = ["--join", fleet.join, "--name=a", "--clients=a", f"--via={outer.address}"]
        site = fleet.run(*flags, out="site")
        inner = slow_line(fleet, down=1.5 * SIZE)
        fleet.worker("a", f"--via={inner.address}", "--save-model=a.safetensors")
        inner.wait_for_limit()
        if trouble == "a cut":
            outer.cut(), site.says("(?s)(has joined 127.*){2}")
        else:
            run.popen.send_signal(signal.SIGINT), site.says("start the run at the top again")
            run.kill().start()
        inner.limits = {}
        run.ends(0), site.ends(0)
    assert trouble != "a cut" or outer.carried["down"] < 2.05 * SIZE
    assert is_the_final_model("a.safetensors")


def test_a_worker_that_connects_again_after_the_end_does_not_set_up_again():
    with Fleet(app=APP) as fleet:
        run = fleet.run("--clients=a,b", "--evaluate-every=0", "--rounds=1")
        lines = [slow_line(fleet), slow_line(fleet, down=1.5 * SIZE)]
        first, _ = (
            fleet.worker(name, f"--via={line.address}", f"--save-model={name}.safetensors")
            for name, line in zip("ab", lines, strict=True)
        )
        first.says("its model is in"), lines[0].cut()
        first.says("(?s)(has joined.*){2}"), time.sleep(1)
        lines[1].cut(), run.ends(0)
        assert "serving a run" not in first.log.split("the run has ended")[1]


def test_a_restarted_worker_gets_the_whole_model_and_then_steps_again():
    flags = [*FLAGS, "--rounds=5", "--compress=int4", "--compress-down=int8", "--interval=1"]
    with Fleet(app=APP) as fleet:
        run = fleet.run(*flags)
        line = fleet.enter_context(Relay(fleet.port))
        worker = fleet.worker("a", f"--via={line.address}", "--save-model=a.safetensors")
        run.says("round 2/"), worker.kill().start()
        run.ends(0)
    lines = history("out")
    assert sorted(round(x["bytes_down"] / SIZE, 2) for x in lines) == [0.25] * 3 + [1] * 2
    assert line.carried["up"] < 1.1 * sum(x["bytes_up"] for x in lines) < SIZE
    assert bits(redpoll.load("a.safetensors")) == simulated(*flags[:-1])


def test_half_of_one_answer_is_not_joined_with_half_of_another():
    with Fleet(app=APP) as fleet:
        run = fleet.run(*FLAGS, "--rounds=1", "--config=differs=true")
        line = slow_line(fleet, up=SIZE / 4)
        worker = fleet.worker("a", f"--via={line.address}")
        line.wait_for_limit(), worker.kill(), line.cut(), worker.start()
        run.ends(0)
    [_, second] = trainings()
    assert set(redpoll.load("out/model.safetensors")["w"].tolist()) == {int(second)}


def test_a_download_goes_on_for_a_new_coordinator():
    with Fleet(app=APP) as fleet:
        run = fleet.run(*FLAGS, "--rounds=1")
        line = slow_line(fleet, down=0.6 * SIZE)
        fleet.worker("a", f"--via={line.address}")
        line.wait_for_limit(), run.kill(), line.cut(), run.start()
        run.ends(0)
    assert line.carried["down"] < 1.3 * SIZE


@pytest.mark.parametrize("fails", [False, True])
def test_what_ends_while_the_line_is_down_is_kept_and_audited_once(fails):
    with Fleet(app=APP) as fleet:
        Path("hold").touch()
        run = fleet.run(*FLAGS, "--rounds=1", f"--config=fails={json.dumps(fails)}")
        line = fleet.enter_context(Relay(fleet.port))
        worker = fleet.worker("a", f"--via={line.address}", "--audit=audit.jsonl")
        wait_until(trainings)
        line.port = free_port()
        line.cut(), worker.says("trying again"), Path("hold").unlink()
        worker.says("train failed" if fails else "train took")
        line.port = fleet.port
        assert ("KeyError" in run.ends(int(fails))) == fails
    messages = [json.loads(x)["message"] for x in Path("audit.jsonl").read_text().splitlines()]
    assert len(trainings()) == messages.count("train") == messages.count("resume") == 1
    if not fails:
        command("report", "out", "--audit=audit.jsonl")


@pytest.mark.parametrize("way", ["deadline", "interrupt", "another run"])
def test_a_call_that_is_not_wanted_is_still_called_off(way):
    with Fleet(app=APP) as fleet:
        Path("hold").touch()
        worker = fleet.start_manager().worker("a")
        flags = ["run", "app.py", *FLAGS, "--rounds=1", "--manager", fleet.admin]
        run = fleet.start(*flags, "-o=out", *["--deadline=2"] * (way == "deadline"))
        wait_until(trainings)
        if way == "interrupt":
            run.popen.send_signal(signal.SIGINT)
        elif way == "another run":
            run.kill(), fleet.start(*flags, "-o=other")
        worker.says("train was called off")
        assert not is_alive(trainings()[0])


def test_two_runs_share_a_worker_whose_line_drops():
    flags = [*FLAGS, "--rounds=1", "--config=seconds=1.5"]
    with Fleet(app=APP) as fleet:
        line = slow_line(fleet.start_manager())
        fleet.worker("a", f"--via={line.address}")
        line.cut_every(0.6)
        runs = [
            fleet.start("run", "app.py", *flags, f"-o={x}", "--manager", fleet.admin) for x in "xy"
        ]
        for run in runs:
            run.ends(0, 120)
    assert len(trainings()) == 2
    assert [bits(redpoll.load(f"{x}/model.safetensors")) for x in "xy"] == [simulated(*flags)] * 2


@pytest.mark.parametrize(
    ("asked", "refusal"),
    [
        ({"f17": message(f1="other", f6=1)}, b"it is ending a call of another run"),
        ({"f12": ""}, b"worker a only trains"),
    ],
    ids=["another run's beginning", "a lease's listing"],
)
def test_a_request_that_is_turned_away_and_its_late_cancel_cost_no_training(asked, refusal):
    with Fleet(app=APP) as fleet:
        Path("hold").touch()
        line = fleet.enter_context(Relay(fleet.start_manager().port))
        worker = fleet.worker("a", f"--via={line.address}", "--train-only")
        run = fleet.start("run", "app.py", *FLAGS, "--rounds=1", "-o=out", "--manager", fleet.admin)
        # While it is stopped, the run can't ask for its call again.
        wait_until(trainings), run.popen.send_signal(signal.SIGSTOP)
        line.cut(), worker.says("(?s)(has joined.*){2}")
        with Peer(fleet, fleet.admin) as peer, peer.stream("Lease") as lease:
            lease.ask(message(f4=message(f2="a")))
            for number in (1, 2):
                assert refusal in lease.ask(message(f1=number, **asked))
                lease.send(message(f1=number, f9=b""))
        Path("hold").unlink(), run.popen.send_signal(signal.SIGCONT)
        run.ends(0)
    assert len(trainings()) == 1


def test_a_shipped_app_gets_through_and_a_revoked_ones_answer_stays():
    with Fleet(app=APP) as fleet:
        Path("table.txt").write_text("x" * SIZE), Path("hold").touch()
        run = fleet.run(*FLAGS, "--rounds=1", "--ship", "--include=table.txt")
        line = slow_line(fleet)
        line.cut_every(0.6)
        flags = ["--join", fleet.join, "--name=a", "--apps=apps", f"--via={line.address}"]
        worker = fleet.start("worker", *flags)
        digest = worker.says(r"redpoll apps approve \S+ (\w+)")[1]
        assert line.carried["down"] < 1.5 * SIZE
        command("apps", "approve", "apps", digest)
        wait_until(lambda: list(Path().rglob("trained")))
        line.port = free_port()
        line.cut(), Path("hold").unlink(), worker.says("train took")
        command("apps", "revoke", "apps", digest)
        line.port, before = fleet.port, line.carried["up"]
        run.says("(?s)(waiting for a to approve.*){2}"), time.sleep(1)
        assert line.carried["up"] - before < SIZE / 10
