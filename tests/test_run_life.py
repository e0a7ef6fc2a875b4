"""Kept rounds, forks, patience, the delivered model, and scoring the first one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import bits, command, f32, history
from private_runs import oracle, report
from studies import APP, Study, report_of, write_app


def new_run(out, scores=None, **settings):
    """A run with state on its clients, in its strategy and in its round hook."""
    app = redpoll.App()
    app.init(lambda ctx: {"w": f32(0, 0)})
    app.test(lambda model, ctx: {"score": scores[ctx.round] if scores else ctx.round})

    @app.train
    def train(model, ctx):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        return {"w": model["w"] + np.random.rand(2).astype("f4") * ctx.state["calls"]}, 1

    @app.round
    def own(model, server):
        server.state["sum"] = server.state.get("sum", 0) + server.round
        server.log("sum", server.state["sum"])
        return server.train(model).aggregate()

    settings = {"strategy": "fedadam", "fraction": 0.7, "clients": 3} | settings
    return redpoll.Run(app, out=out, runner=redpoll.LocalRunner(0), **settings)


def play(out, last, **settings):
    run = new_run(out, **settings)
    list(run.rounds(last))
    return run


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_fork_goes_on_to_its_parents_bits_and_leaves_that_as_it_is():
    parent = play("old", 7, keep_every=2)
    assert sorted(path.name for path in Path("old/kept").iterdir()) == ["2", "4", "6"]
    assert bits(redpoll.load("old/kept/4/model.safetensors")) == bits(play("four", 4).model)
    before = files_in("old")
    assert new_run("new", fork="old:4").round == 4
    play("new", 5, fork="old:4", keep_every=5)
    assert files_in("old") == before
    old = history("old")
    shutil.rmtree("old")
    assert bits(play("new", 7, fork="old:4").model) == bits(parent.model)
    assert bits(play("newer", 7, fork="new:5").model) == bits(parent.model)
    new = history("new")
    assert [x["metrics"] for x in new] == [x["metrics"] for x in old] and new[:4] == old[:4]
    assert new[4]["run"] != old[4]["run"] == new[4]["fork"]["run"]
    assert report_of("new")["run"]["forked_from"] == {"run": old[0]["run"], "round": 4}


def test_a_fork_may_have_another_seed_or_strategy():
    parent = play("old", 4, keep_every=2)
    models = {
        str(bits(play(str(number), 4, fork="old:2", **settings).model))
        for number, settings in enumerate(
            [{}, {"seed": 1}, {"strategy": "fedavg"}, {"strategy": "fedyogi"}]
        )
    }
    assert len(models) == 4 and str(bits(parent.model)) in models
    # The same strategy keeps its momentum, so twice the rate makes twice the step.
    start = redpoll.load("old/kept/2/model.safetensors")["w"]
    steps = [
        play(f"lr{lr}", 3, fork="old:2", strategy=f"fedadam:lr={lr}").model["w"] - start
        for lr in (0.1, 0.2)
    ]
    own = play("three", 3).model["w"] - start
    assert steps[1] == pytest.approx(2 * steps[0], rel=1e-4)
    assert steps[0] / own == pytest.approx([(steps[0] / own)[0]] * 2, rel=1e-4)


def test_a_fork_that_cannot_be_is_refused():
    play("old", 4, keep_every=2), play("plain", 1)
    for out, settings, words in [
        ("new", {"fork": "old"}, "as in runs/old:5"),
        ("new", {"fork": "old:3"}, "has kept only 2, 4"),
        ("new", {"fork": "plain:1"}, "it had no keep_every"),
        ("new", {"fork": "nowhere:1"}, "there is no run"),
        ("new", {"fork": "old:2", "secure": True, "fraction": 1}, "which a fork must keep"),
        ("plain", {"fork": "old:2"}, "no fork of that"),
        ("old", {"fork": "old:2"}, "no fork of that"),
    ]:
        with pytest.raises(redpoll.BadValue, match=words):
            new_run(out, **settings)
    assert not Path("new").exists()


def test_a_kill_after_a_commit_loses_no_kept_round_and_no_forks_history():
    play("old", 2, keep_every=2)
    shutil.rmtree("old/kept")
    expected = play("old", 3, keep_every=2).model
    new_run("new", fork="old:2"), Path("new/rounds.jsonl").unlink()
    assert bits(play("new", 3, fork="old:2").model) == bits(expected)
    assert [line["round"] for line in history("new")] == [1, 2, 3]
    command("backup", "old", "copy")
    assert bits(play("of-copy", 3, fork="copy:2").model) == bits(expected)


@pytest.mark.parametrize("key", [None, "key"])
def test_a_fork_inherits_all_that_its_parent_has_spent_and_shares_no_noise(key):
    terms = {"privacy": redpoll.Privacy(noise=2, clip=1), "fraction": 1, "privacy_key": key}
    terms["strategy"] = "fedavg"
    play("old", 2, keep_every=2, **terms)
    fork, parent = play("early", 3, fork="old:2", **terms), play("old", 3, **terms)
    assert np.abs(fork.model["w"] - parent.model["w"]).min() > 1e-4
    play("old", 5, **terms), play("late", 3, fork="old:2", **terms)
    assert history("late")[2]["epsilon"] == pytest.approx(oracle(2, 1, 6), rel=0.001)
    assert report("late")["budgets"][0]["releases"][0]["count"] == 6
    keys = {Path(out, "resume/privacy.key").read_bytes() for out in ("old", "early", "late")}
    assert len(keys) == (1 if key else 3)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["manager", "store"])
def test_real_workers_keep_their_state_for_a_fork_or_are_named(way):
    with Study(way) as study:
        study.site("a", "study/app.py"), study.site("b", "study/app.py")
        for last in (3, 6):
            study.play("--clients=a,b", f"--rounds={last}", "--keep-every=2").ends(0)
        flags = ["--clients=a,b", "--rounds=6", "--fork=out:2"]
        study.play(*flags, out="new").ends(0)
        models = (Path(out, "model.safetensors").read_bytes() for out in ("out", "new"))
        assert next(models) == next(models)
        shutil.rmtree(".redpoll/b/state")
        said = study.play(*flags, out="third").ends(1)
        assert "client b: StateIsLost" in said and "--reset-state" in said
        study.play(*flags, "--reset-state=b", out="third").ends(0)
    calls = history("third")[2]["client_metrics"]
    assert (calls["a"]["train.calls"], calls["b"]["train.calls"]) == (3, 1)


@pytest.mark.slow
def test_a_fork_goes_through_sites():
    with Study("manager") as study:
        top = ["run", "study/app.py", f"--join={study.join}"]
        study.start("worker", "study/app.py", "--store=inner", "--name=a")
        for out, flag in [("out", "--keep-every=2"), ("new", "--fork=out:2")]:
            sites = [
                study.start(*top, "--name=lab", "--out=lab", "--clients=2", "--workers=0"),
                study.start(*top, "--name=plant", "--out=plant", "--clients=a", "--store=inner"),
            ]
            for process in [study.play("--clients=lab,plant", "--rounds=5", flag, out=out), *sites]:
                process.ends(0)
    assert [line["metrics"]["train.calls"] for line in history("new")] == [1, 2, 3, 4, 5]


def test_patience_counts_evaluations_and_outlasts_a_resume(caplog):
    scores = [0, 9, 1, 9, 3, 9, 3, 9, float("nan"), 9, 5, 9, 4, 9, 4, 9, 4]
    settings = {"scores": scores, "keep_best": "test.score:max", "evaluate_every": 2}
    assert play("out", 6, patience=2, **settings).round == 6 and not caplog.text
    assert play("out", 16, patience=2, **settings).round == 8
    assert "patience has stopped the run after round 8: the best is round 4" in caplog.text
    assert play("out", 16, patience=2, **settings).round == 8
    assert play("out", 15, patience=3, **settings).round == 15
    assert play("out", 20, patience=3, **settings).round == 16


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"patience": 1}, "patience needs keep_best"),
        ({"deliver": "best"}, "needs keep_best"),
        ({"deliver": "first"}, "last or best"),
        ({"keep_every": 0}, "keep_every must be at least 1"),
        ({"identity": "lead"}, "needs ship"),
    ],
)
def test_a_setting_that_lacks_what_it_needs_is_refused(settings, words):
    with pytest.raises(redpoll.BadValue, match=words):
        new_run("out", **settings)


@pytest.mark.parametrize(
    "terms", [{}, {"secure": True}, {"privacy": redpoll.Privacy(noise=1, clip=1)}]
)
def test_the_first_model_is_scored_once_as_round_0_and_can_be_the_best(terms):
    settings = {"scores": [5, 1, 2, 3], "keep_best": "test.score:max", "fraction": 1, **terms}
    settings |= {"privacy_key": "key"} if "privacy" in terms else {}
    [first] = new_run("out", evaluate_first=True, **settings).rounds(0)
    assert (first.number, first.metrics, first.clients) == (0, {"test.score": 5}, [])
    assert first.epsilon == (0 if "privacy" in terms else None)
    run = new_run("out", evaluate_first=True, patience=2, **settings)
    assert [x.number for x in run.rounds(3)] == [1, 2]
    assert [row["round"] for row in run.history] == [0, 1, 2]
    assert redpoll.load("out/best.safetensors")["w"].tolist() == [0, 0]
    assert bits(run.model) == bits(play("plain", 2, **settings).model)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["manager", "store"])
def test_a_runs_text_stays_within_the_path_of_the_delivered_model(way):
    with Study(way) as study:
        app = write_app(app=APP.replace('"sepsis"', '"../{round}"'))
        flags = ["--clients=a", "--rounds=3", "--keep-best=evaluate.error:min", "--config=target=3"]
        worker = study.site("a", app, "--save-model=models/{app}/{run}.{round}.npz", "--once")
        assert "models" in worker.ends(1)
        Path("models").mkdir(), worker.start().says("has joined")
        study.play(*flags, "--deliver=best", "--evaluate-first").ends(0), worker.ends(0)
        worker.start().says("has joined"), study.play(*flags).ends(0), worker.ends(0)
    run = history("out")[0]["run"]
    found = {str(path): redpoll.load(path)["w"][0] for path in Path().rglob("*.npz")}
    assert found == {f"models/____round_/{run}.{n}.npz": w for n, w in [(2, 3), (3, 6)]}


@pytest.mark.slow
@pytest.mark.parametrize("terms", [[], ["--secure"]])
def test_the_first_score_is_not_lost_to_sites_that_fail_at_first(terms):
    flags = ["--clients=a,b,c", "--rounds=1", "--evaluate-first", *terms]
    with Study("store") as study:
        for name in "abc":
            reads = [] if name == "a" else ["--set=in_setup=open('data')"]
            study.site(name, "study/app.py", *reads)
        assert "round 0 (evaluate_first) failed" in study.play(*flags).ends(1)
        run = study.play(*flags, "--retries=inf")
        run.says(r"round 0 \(evaluate_first\) is tried again"), Path("data").touch()
        run.ends(0)
    assert [line["metrics"]["evaluate.error"] for line in history("out")] == [0, 1]


def test_evaluate_first_says_when_it_comes_too_late(caplog):
    list(new_run("out").rounds(1))
    list(new_run("out", evaluate_first=True).rounds(2))
    assert "evaluate_first does nothing" in caplog.text
