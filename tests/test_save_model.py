"""`--save-model` loses no model, and says when one is unfinished."""

from pathlib import Path

import pytest
import redpoll
from clients import APP
from fleets import Fleet
from helpers import bits
from redpoll._loading import app as load_app
from studies import report_of


@pytest.fixture
def worker():
    with Fleet(app=APP) as fleet:
        worker = fleet.start_manager().worker("a", "--save-model=final.npz")
        yield worker


def play(out, last, leaves_after=None, seed=0):
    runner = redpoll.FleetRunner("manager/admin.url")
    run = redpoll.Run(load_app("app.py"), ["a"], out=out, seed=seed, runner=runner)
    rounds = run.rounds(last)
    for r in rounds:
        if r.number == leaves_after:
            rounds.close()
    return bits(run.model)


def saved():
    """The model at the path itself, and those beside it."""
    beside = {path.name: bits(redpoll.load(path)) for path in Path().glob("final.*.npz")}
    return bits(redpoll.load("final.npz")), beside


def test_an_unfinished_model_does_not_replace_a_finished_one(worker):
    finished, unfinished = play("out", 3), play("out", 50, leaves_after=5)
    own, beside = saved()
    [name] = beside
    assert (own, beside[name]) == (finished, unfinished) and "unfinished" in name
    worker.says(f"stopped after round 5 of 50; its unfinished model is in {name}")


def test_a_loop_that_is_left_early_still_delivers(worker):
    assert (play("out", 50, leaves_after=2), {}) == saved()
    worker.says("its unfinished model is in final.npz")
    assert (play("out", 4), {}) == saved()


def test_another_runs_model_is_kept(worker):
    first, second = play("one", 2), play("two", 2, seed=1)
    own, beside = saved()
    assert (own, list(beside.values())) == (second, [first])
    worker.says(f"and the one that was there in {next(iter(beside))}")
    play("two", 2, seed=1)
    assert saved() == (second, beside)
    delivered = [run["delivered"]["path"] for run in report_of(".redpoll/a")["runs"]]
    assert delivered == [*beside, "final.npz"]


def test_a_file_of_unknown_origin_is_kept(worker):
    Path("final.npz").write_text("precious")
    play("out", 1)
    assert [path.read_text() for path in Path().glob("final.*.npz")] == ["precious"]
