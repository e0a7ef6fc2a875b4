"""Whole Flower projects whose servers play their own rounds, beside Flower's own code."""

import json
import signal
from pathlib import Path

import pytest
import redpoll
from fleets import Fleet
from flower_runs import APPS, under_flower, under_redpoll, warnings
from helpers import history
from redpoll.compat import _flower_grid


@pytest.fixture
def play(capfd):
    def play(name, *flags, clients=3, rounds=4, out="out", status=0):
        flags = [f"--clients={clients}", f"--rounds={rounds}", f"--out={out}", *flags]
        return under_redpoll(capfd, "run", APPS / name, *flags, status=status)

    return play


def result():
    """What the code after the ServerApp's rounds has saved, since this was last called."""
    saved = json.loads(Path("result.json").read_text())
    Path("result.json").unlink()
    return saved


def flowers_result(name, config=(), clients=3, rounds=4):
    under_flower(APPS / name, clients, rounds, config)
    return result()


def metric(name):
    return [line["metrics"][name] for line in history("out")]


@pytest.mark.parametrize("own_start", [False, True])
def test_a_schedule_with_client_state(play, own_start):
    expected = flowers_result("schedule", {"own-start": own_start})
    assert not warnings(play("schedule", f"--config=own-start={json.dumps(own_start)}"))
    assert result() == expected
    assert redpoll.load("out/model.safetensors")["w"].tolist() == expected["w"]
    assert (
        metric("train.lr")
        == metric("server.train.lr")
        == pytest.approx([0.25, 0.125, 0.125, 0.0625])
    )
    assert metric("server.evaluate.loss") == expected["losses"]
    assert metric("test.distance") == expected["distances"][1:]
    assert [len(line["clients"]) for line in history("out")] == [2] * 4


@pytest.mark.parametrize("own_start", [False, True])
def test_a_schedule_goes_on_after_failures_and_with_more_rounds(play, own_start):
    flag = f"--config=own-start={json.dumps(own_start)}"
    for number in (1, 3):
        Path(f"fail in {number}").touch()
        assert "the test has asked for this" in play("schedule", flag, status=1)
    assert not Path("result.json").exists()
    assert not warnings(play("schedule", flag))
    assert result() == flowers_result("schedule", {"own-start": own_start})
    assert not warnings(play("schedule", flag, rounds=6))
    assert result() == flowers_result("schedule", {"own-start": own_start}, rounds=6)


def test_a_resume_says_that_it_keeps_the_decayed_rate(play):
    play("schedule", rounds=2)
    printed = play("schedule", "--config=learning-rate=1.0", rounds=3)
    assert "keeps the train_config['lr'] that its rounds have made" in printed
    assert metric("train.lr") == [0.25, 0.125, 0.125]


def test_statistics(play):
    assert not warnings(play("cohort"))
    assert result() == flowers_result("cohort") and len(history("out")) == 4
    assert not warnings(play("cohort", rounds=5))
    assert result() == flowers_result("cohort", rounds=5) and len(history("out")) == 5


def test_rounds_that_end_before_the_loop_does(play):
    [warning] = warnings(play("cohort", "--config=num-server-rounds=4", rounds=2))
    assert "has not ended with round 2" in warning and not Path("result.json").exists()
    [warning] = warnings(play("cohort", "--config=num-server-rounds=4", rounds=9))
    assert "has ended with round 4" in warning
    assert result() == flowers_result("cohort") and len(history("out")) == 4


def test_a_server_that_waits_for_more_nodes_fails(play, monkeypatch):
    monkeypatch.setattr(_flower_grid, "_LONGEST_WAIT", 0.1)
    assert "waits for more nodes than the run's 1" in play("cohort", clients=1, status=1)


def test_queries_from_the_command(capfd):
    def ask(*flags, status=0):
        return under_redpoll(capfd, "ask", APPS / "cohort", "--clients=3", *flags, status=status)

    def as_json(*flags):
        return json.JSONDecoder().raw_decode(ask(*flags, "--json"))[0]

    expected = flowers_result("cohort")
    found = as_json("default", '--value={"bins": 3}')["sum"]["found"]
    assert found == {"ages": expected["ages"][1], "num-examples": 20 + 30 + 40}
    each = as_json("wards", "--each")["values"].values()
    assert [one["found"]["busiest"] for one in each] == expected["wards"]
    assert "takes a dict" in ask("default", "--value=3", status=1)


@pytest.mark.parametrize(("method", "trees"), [("bagging", 12), ("cyclic", 4)])
def test_boosted_trees(play, method, trees):
    expected = flowers_result("bagging", {"method": method})
    assert len(expected["learner"]["gradient_booster"]["model"]["trees"]) == trees
    for rounds in (2, 4):
        assert not warnings(play("bagging", f"--config=method={method}", rounds=rounds))
    assert result() == expected
    assert json.loads(redpoll.load("out/model.safetensors")["0"].tobytes()) == expected
    assert metric("server.evaluate.accuracy")[-1] > 0.8


@pytest.mark.slow
def test_a_killed_run_on_real_workers_has_the_simulations_bits(play):
    folder = APPS / "schedule"
    Path("fail in 3").write_text(str(signal.SIGKILL.value))
    with Fleet() as fleet:
        fleet.start_manager()
        flags = ["--clients=2", "--rounds=4", "--out=out", f"--manager={fleet.admin}"]
        run = fleet.start("run", folder, *flags)
        fleet.worker("0", app=folder, waits=False), fleet.worker("1", app=folder, waits=False)
        run.ends(-signal.SIGKILL)
        assert "going on after round 2" in run.start().ends(0)
    assert result() == flowers_result("schedule", clients=2)
    play("schedule", clients=2, out="simulated")
    assert len({Path(x, "model.safetensors").read_bytes() for x in ("out", "simulated")}) == 1


@pytest.mark.slow
def test_a_workers_policy_applies_to_queries():
    folder = APPS / "cohort"
    expected = flowers_result("cohort", clients=2, rounds=1)
    with Fleet() as fleet:
        run = fleet.run("--clients=2", "--rounds=1", "--quorum=0.5", app=folder)
        # The first has 20 patients, and the second 30.
        fleet.worker("0", "--min-samples=25", app=folder, waits=False)
        fleet.worker("1", "--min-samples=25", "--allow-queries=default", app=folder, waits=False)
        run.ends(0)
    found, failures = result(), history("out")[0]["failures"]
    assert sum(found["ages"][0]) == 30 and "--min-samples 25" in failures["0"]
    assert found["wards"] == expected["wards"][:1] and "--allow-queries" in failures["1"]
