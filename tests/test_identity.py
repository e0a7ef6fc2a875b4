"""Which app serves a run: digests, names, `--same-code`, and several apps on one worker."""

import pytest
import redpoll
from helpers import command, history
from studies import APP, Study, ran, write_app


@pytest.fixture(params=["manager", "store"])
def study(request):
    with Study(request.param) as study:
        yield study


@pytest.mark.slow
def test_other_code_is_a_warning_and_is_recorded_when_it_changes(study):
    study.site("a", write_app("a")), study.site("b", write_app("b", step=2))
    said = study.play("--clients=a,b", "--rounds=2").ends(0)
    assert said.count("differs") == 1 and "the code of client b differs" in said
    write_app("b")
    assert "differs" not in study.play("--clients=a,b", "--rounds=4").ends(0)
    lines = history("out")
    own = lines[0]["app"]["digest"]
    assert lines[0]["code"]["a"] == own != lines[0]["code"]["b"]
    assert [line.get("code") for line in lines[1:]] == [None, {"b": own}, None]
    assert ["app" in line for line in lines] == [True, False, False, False]


@pytest.mark.parametrize("way", ["listen", "manager", "store"])
def test_same_code_turns_last_weeks_code_away(way):
    with Study(way) as study:
        run = study.play("--clients=a", "--rounds=1", "--same-code", "--include=helper.py")
        old = study.site("a", write_app("old", step=2))
        run.says("worker a is turned away: the run has --same-code, but its app's digest is")
        old.says("turned away"), old.kill()
        assert "setup" not in ran("a")
        study.site("a", write_app("new"))
        run.ends(0)


@pytest.mark.slow
def test_one_worker_serves_several_apps_by_their_names(study):
    other = APP.replace("sepsis", "stroke") + "    app.function(lambda: 'stroke', name='which')"
    study.site("a", write_app("a"), write_app("b", step=2, app=other))
    for out, app, step in [("1", other, 2), ("2", APP, 1)]:
        study.play("--clients=a", "--rounds=1", app=write_app(app=app, step=3), out=out).ends(0)
        assert redpoll.load(f"{out}/model.safetensors")["w"][0] == step
    if study.way == "manager":
        assert redpoll.FleetRunner(study.admin).function("which")() == "stroke"
    write_app(app=APP.replace("sepsis", "asthma"))
    words = "a is turned away: it serves sepsis, stroke, and the run's app is called asthma"
    study.play("--clients=a", "--rounds=1").says(words)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["listen", "store"])
def test_a_worker_outlasts_another_study_and_a_check_of_other_code(way):
    with Study(way) as study:
        run = study.play(
            "--clients=a", "--rounds=1", app=write_app("2", app=APP.replace("sepsis", "stroke"))
        )
        worker = study.site("a", write_app("a", step=2))
        worker.says("turned away"), run.kill()
        assert "--same-code" in study.play("--clients=a", "--same-code", "--check").ends(1)
        study.play("--clients=a", "--rounds=1").ends(0)


def test_apps_that_no_run_could_tell_apart_are_refused():
    flags = ["worker", "--store=store", write_app("a")]
    assert "two of the apps have sepsis" in command(*flags, write_app("b"), status=1)
    assert "matches no file" in command(*flags, "--include=*.csv", status=1)


def test_a_name_on_one_side_alone_is_no_obstacle():
    with Study("store") as study:
        study.site("a", write_app("a", app=APP.replace('name="sepsis"', "")))
        study.site("b", write_app("b"))
        study.play("--clients=a,b", "--rounds=1").ends(0)
        write_app(app=APP.replace('name="sepsis"', ""))
        study.play("--clients=a,b", "--rounds=1", out="next").ends(0)
