"""A site's rules hold whatever the run says, and the run hears which rule has refused."""

import json
from pathlib import Path

import pytest
import redpoll
from helpers import command, f32, history
from studies import APP, Study, approve, at, audit_of, ran, rows_of, shipped_by, write_app

ONE = ["--clients=a", "--rounds=1"]


@pytest.fixture(params=["manager", "store"])
def study(request):
    with Study(request.param) as study:
        yield study


def ask(study, name, code, status):
    verb = ("ask", name, f"--value={code}")
    return study.play("--clients=a", verb=verb, out="asked").ends(status)


@pytest.mark.slow
def test_a_config_key_is_refused_at_the_start_and_when_a_round_adds_it(study):
    study.site("a", write_app("a"), "--allow-config=target, lr", "--set=samples=7")
    said = study.play(*ONE, "--config=in_setup=pass", "--config=lr=1").ends(1)
    assert "client a: it refuses: the config has in_setup, and its --allow-config" in said
    assert "setup" not in ran("a")
    hook = """
    @app.round
    def own(model, server):
        server.config |= {"in_train": "1"} if server.round == 2 else {}
        return server.train(model).aggregate()
    """
    run = study.play("--clients=a", "--rounds=2", "--config=lr=1", app=write_app(app=APP + hook))
    assert "round 2 failed" in run.ends(1) and "the config has in_train" in run.log
    assert history("out")[0]["samples"] == 7 and ran("a")[-1] == "train 1 1"


@pytest.mark.slow
def test_only_allowed_queries_are_answered_and_none_from_too_few_samples(study):
    study.site("a", write_app("a"), "--allow-queries=count", "--min-samples=5", "--audit=a.jsonl")
    words = "it refuses: the query is dump, and its --allow-queries allows only count"
    assert f"client a: {words}" in ask(study, "dump", "x", 1)
    ask(study, "count", "[redpoll.metrics.Moments(range(5))]", 0)
    said = ask(study, "count", "dict(x=[redpoll.metrics.Moments([77123] * 4)])", 1)
    assert "a metric in the reply rests on fewer samples than its --min-samples 5" in said
    assert "77123" not in json.dumps([x.get("content") for x in audit_of("a")])
    if study.way == "manager":
        with pytest.raises(redpoll.AccessDenied), study.connect().request("a") as worker:
            worker.listdir()


@pytest.mark.slow
def test_no_update_score_or_pooled_metric_rests_on_too_few_samples():
    few = {
        "moments": "Moments(np.array([[1, np.nan]] * 16 + [[1, 2]] * 4))",
        "histogram": "Histogram([1] * 4 + [np.nan] * 9, [0, 2])",
        "counts": "Counts(list('abab'))",
        "confusion": "Confusion([0, 1, 0, 1], [0, 1, 1, 1], [0, 1])",
        "auc": "AUC([0, 1, 0, 1], [0.1, 0.9, 0.2, 0.8])",
        "survival": "Survival([1, 2, 3, 4], [True, False, True, False], [2])",
    }
    enough = {"sum": "Sum(1)", "five": "Histogram([-1, 1, 1, 1, 3], [0, 2])"}
    made = ", ".join(f"{name}=redpoll.metrics.{code}" for name, code in (few | enough).items())
    with Study() as study:
        run = study.play("--clients=a,b,c", "--rounds=1", "--quorum=0.3")
        for name, own in [("a", "samples=4"), ("b", "held_out=4"), ("c", f"metrics=dict({made})")]:
            study.site(name, "study/app.py", "--min-samples=5", f"--set={own}")
        said = run.ends(0)
    [line] = history("out")
    refusal = "it refuses: the reply rests on fewer samples than its --min-samples 5"
    assert line["failures"] == {"a": refusal, "b": f"in evaluate: {refusal}"}
    assert line["pooled"].keys() == {"train.sum", "train.five"}
    assert line["client_metrics"]["c"].keys().isdisjoint(f"train.{name}" for name in few)
    assert "client c are left out: auc rests on fewer samples than its --min-samples 5" in said


@pytest.mark.slow
def test_a_secure_run_hears_which_rule_has_refused_a_metric():
    with Study() as study:
        run = study.play("--clients=a,b,c", "--rounds=1", "--secure")
        for name, count in {"a": 9, "b": 9, "c": 3}.items():
            metrics = f"--set=metrics=dict(age=redpoll.metrics.Moments(range({count})))"
            study.site(name, "study/app.py", "--min-samples=5", metrics)
        said = run.ends(1)
    assert "client c: it refuses: age rests on fewer samples than its --min-samples 5" in said


@pytest.mark.slow
def test_max_rounds_outlasts_restarts_and_counts_a_round_that_is_asked_again(study):
    worker = study.site("a", write_app("a"), "--max-rounds=3")
    study.play("--clients=a", "--rounds=1").ends(0)
    command("backup", "out", "copy")
    study.play("--clients=a", "--rounds=2").ends(0)
    worker.kill().start()
    said = study.play("--clients=a", "--rounds=5", out="copy").ends(1)
    assert (
        "client a: it refuses: it has trained for this run as often as its --max-rounds 3" in said
    )
    assert [x for x in ran("a") if "train" in x] == ["train 1 1", "train 2 1", "train 2 1"]
    assert rows_of(study.play("--clients=a", "--check").ends(1)) == {"a": "yes yes no -"}
    study.play(*ONE, out="another").ends(0)


def test_only_a_safe_error_sends_its_text(study):
    code = "raise type('Missing', (redpoll.SafeError,), {})('column age is missing') from KeyError"
    study.site("a", write_app("a"), f"--set=in_train={code}('Ann')")
    study.site("b", write_app("b"), "--set=in_train=raise ValueError('Bob')")
    said = study.play("--clients=a,b", "--rounds=1").ends(1)
    assert "client a: train raised SafeError: column age is missing" in said
    assert "client b: train raised ValueError" in said and "Ann" not in said and "Bob" not in said


@pytest.mark.slow
def test_a_site_has_rules_of_its_own_and_passes_its_clients_refusals_up_without_names():
    with Study() as study:
        run = study.play("--clients=plant,lab,mill", "--rounds=1")
        site = ["run", "study/app.py", f"--join={study.join}", "--workers=0"]
        study.start(*site, "--name=lab", "--out=lab", "--clients=2", "--min-samples=101")
        unsafe = "--config=in_train=raise redpoll.SafeError('no ages')"
        study.start(*site, "--name=mill", "--out=mill", "--clients=ward-8", unsafe)
        flags = ["--join", study.join, "--name=plant", "--clients=ward-7"]
        study.run(*flags, app="study/app.py", out="plant")
        study.site("ward-7", "study/app.py", "--max-rounds=0")
        said = run.ends(1)
    assert "client lab: it refuses: the reply rests on fewer samples" in said
    assert "client plant: train raised RoundFailed: at its own clients, it refuses" in said
    assert "at its own clients, no ages" in said and "ward-" not in said


@pytest.mark.slow
@pytest.mark.parametrize("way", ["listen", "store"])
def test_check_says_how_far_each_client_gets(way):
    names = "ready,absent,waits,old,strict,secure,broken"
    with Study(way) as study:
        run = study.play("--ship", "--clients=ready,waits", "--rounds=1")
        study.receiver("ready"), study.receiver("waits")
        study.site("strict", "study/app.py", "--allow-config=")
        study.site("broken", "study/app.py", "--set=in_setup=raise redpoll.SafeError('no file')")
        approve("ready", shipped_by(run))
        run.says("for waits to approve"), run.kill()
        run = study.play("--ship", f"--clients={names}", "--config=lr=1", "--check")
        study.site("old", write_app("old", app=APP.replace("App(", "App('0', ")))
        study.site("secure", "study/app.py", "--budget=epsilon=1")
        said = run.ends(1)
    assert rows_of(said) == {
        "ready": "yes yes yes yes",
        "absent": "no - - -",
        "waits": "yes no - -",
        "old": "yes no - -",
        "strict": "yes yes no -",
        "secure": "yes yes no -",
        "broken": "yes yes yes no",
    }
    for words in [
        "waits: it has not approved app",
        'old: its app has version "0"',
        "strict: it refuses: the config has lr, and its --allow-config allows none",
        "broken: setup raised SafeError: no file",
    ]:
        assert words in said
    assert not Path("out/rounds.jsonl").exists()


@pytest.mark.slow
def test_check_reaches_a_sites_clients_and_counts_the_workers_that_are_missing():
    with Study() as study:
        run = study.play("--clients=2", "--check", "--deadline=8")
        flags = ["--join", study.join, "--name=plant", "--clients=ward-7"]
        study.run(*flags, app="study/app.py", out="plant", env=at("plant"))
        study.site("ward-7", "study/app.py", "--set=in_setup=1 / 0")
        said = run.ends(1)
    assert rows_of(said) == {"plant": "yes yes yes no", "(others)": "no - - -"}
    assert "1 of 2 workers have joined" in said and "ward-7" not in said


@pytest.mark.parametrize("workers", [0, 1])
def test_a_simulation_can_be_checked_between_its_rounds(workers):
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 1))
    run = redpoll.Run(app, 2, model=[f32(1)], runner=redpoll.LocalRunner(workers))
    ready = [redpoll.ClientCheck(x, True, True, True, True, None, None) for x in "01"]
    assert run.check() == ready and [run.check() for _ in run.rounds(2)] == [ready] * 2


def test_a_sites_rule_is_no_flag_of_a_run():
    said = command("run", write_app(), *ONE, "--min-samples=5", status=1)
    assert "--min-samples is a site's rule" in said
