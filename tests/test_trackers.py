"""A run's metrics in the real TensorBoard and the real MLflow."""

import json
import math
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import redpoll
from browser import get
from clients import APP, began, held
from fleets import Fleet
from helpers import ROOT, command, history, python, wait_until
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

EVENTS = "tensorboard/events.out.tfevents.redpoll"


def scalars(out):
    """Each tag's steps and values, with nothing purged: a round that is there twice shows."""
    found = {}
    [file] = Path(out, "tensorboard").iterdir()
    for event in LegacyEventFileLoader(str(file)).Load():
        for value in event.summary.value:
            assert value.HasField("simple_value")
            found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def train(rounds, out="out", **settings):
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 2, {"a.b": ctx.round - 1 + ctx.config.get("more", 0)}))
    app.test(lambda model, ctx: {"nan": math.nan})
    settings = {"tensorboard": True, "runner": redpoll.LocalRunner(0), **settings}
    return list(redpoll.Run(app, 3, model=np.zeros(1), out=out, **settings).rounds(rounds))


def steps(count):
    return [(n + 1, n) for n in range(count)]


def test_each_round_is_there_once_whatever_has_happened_to_the_file():
    train(2, tensorboard=False)
    assert not Path("out/tensorboard").exists()
    train(2)
    assert scalars("out")["train/a.b"] == steps(2)
    file = Path("out", EVENTS)
    damages = [
        lambda: None,
        lambda: os.truncate(file, file.stat().st_size - 7),
        lambda: file.write_bytes(file.read_bytes() * 2),
        lambda: shutil.rmtree(file.parent),
    ]
    for rounds, damage in enumerate(damages, 3):
        damage(), train(rounds)
        assert scalars("out")["train/a.b"] == steps(rounds)
    found = scalars("out")
    assert found["round/samples"][-1] == (6, 6) and math.isnan(found["test/nan"][-1][1])


def test_a_restored_or_new_run_replaces_the_old_rounds():
    train(2), command("backup", "out", "backup"), train(5)
    shutil.copytree("out/tensorboard", "backup/tensorboard")
    train(3, out="backup", config={"more": 10})
    assert scalars("backup")["train/a.b"] == [*steps(2), (3, 12)]
    shutil.copytree("out/tensorboard", "new/tensorboard"), train(2, out="new")
    assert scalars("new")["train/a.b"] == steps(2)


def test_a_private_run_writes_no_times_and_no_counts():
    rounds = train(2, privacy=redpoll.Privacy(noise=5, clip=1))
    found = scalars("out")
    assert found.keys() == {"round/epsilon", "test/nan"}
    assert found["round/epsilon"][-1] == (2, pytest.approx(rounds[-1].epsilon))
    assert {x.wall_time for x in LegacyEventFileLoader(f"out/{EVENTS}").Load()} == {0}


def test_a_file_that_cannot_be_written_costs_only_a_warning(caplog):
    Path("out").mkdir(), Path("out/tensorboard").touch()
    assert len(train(3)) == 3
    assert caplog.text.count("TensorBoard's file is not up to date") == 1
    with pytest.raises(redpoll.BadValue, match=r"tensorboard .* needs out"):
        train(1, out=None)


@pytest.mark.parametrize("reader", ["true", "false"], ids=["rust", "python"])
@pytest.mark.slow
def test_a_running_tensorboard_follows_a_run_through_a_kill(reader):
    with Fleet(app=APP) as fleet:
        hold = held("0-4")
        run = fleet.start("run", "app.py", "--clients=1", "--rounds=6", "--tensorboard")
        began("0-4")
        flags = ["--logdir=runs", "--host=127.0.0.1", "--port=0", f"--load_fast={reader}"]
        board = fleet.start(
            *flags, "--reload_interval=1", program=[sys.executable, "-m", "tensorboard.main"]
        )
        url = board.says(r"http://127.0.0.1:\d+/")[0]
        fleet.callback(lambda: (board.popen.terminate(), board.popen.wait(30)))

        def shows_the_history():
            status, text = get(
                url + "data/plugin/scalars/scalars?run=app/tensorboard&tag=train/calls"
            )
            lines = history("runs/app")
            wanted = [[x["time"], x["round"], x["metrics"]["train.calls"]] for x in lines]
            return status == 200 and json.loads(text) == wanted

        wait_until(shows_the_history)
        run.kill(), hold.unlink(), run.start().ends(0)
        wait_until(shows_the_history)
        assert len(history("runs/app")) == 6


@pytest.mark.slow
def test_the_recipe_for_mlflow_logs_each_round_once_across_a_crash():
    page = (ROOT / "docs/trackers.md").read_text()
    app, *_, recipe = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    # The process dies after round 3 is committed, and before MLflow has heard of it.
    crash = """
import os
rounds = redpoll.Run.rounds
redpoll.Run.rounds = lambda *all: (os._exit(9) if r.number == 3 else r for r in rounds(*all))
"""
    python(app + crash + recipe, status=9)
    read = """
if __name__ == "__main__":
    [found] = client.search_runs([experiment.experiment_id])
    logged = client.get_metric_history(found.info.run_id, "train.loss")
    print(sorted([x.step, x.value] for x in logged), found.info.status, found.data.params)
"""
    printed = python(app + recipe + read)
    assert f"{[[n, 1 / n] for n in range(1, 6)]} FINISHED {{'lr': '0.1'}}" in printed
