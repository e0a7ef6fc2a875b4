"""The history's hashes, the report, and a site's audit checked against a run."""

import contextlib
import hashlib
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, command, history
from studies import APP, Study, audit_of, report_of, write_app

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """A run of three rounds, in which `a` audits and `b` does not."""
    folder = tmp_path_factory.mktemp("played")
    with contextlib.chdir(folder), Study() as study:
        run = study.play("--clients=a,b", "--rounds=2", "--config=target=1", "--keep-every=1")
        study.site("a", "study/app.py", "--audit=a.jsonl", "--set=path=/srv/a", "--min-samples=3")
        study.site("b", write_app("b", step=2))
        run.ends(0)
        study.play("--clients=a,b", "--rounds=3", "--config=target=2").ends(0)
    return folder


@pytest.fixture(autouse=True)
def copy(played, in_an_empty_folder):
    shutil.copytree(played, ".", dirs_exist_ok=True)


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def rewrite(path, change):
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    Path(path).write_text("".join(json.dumps(x, separators=",:") + "\n" for x in change(lines)))


def test_the_history_and_the_audit_have_the_same_hashes():
    lines, trained = history("out"), [x for x in audit_of("a") if x["message"] == "train"]
    models = [
        "out/kept/1/model.safetensors",
        "out/kept/2/model.safetensors",
        "out/model.safetensors",
    ]
    assert [line["model_sha256"] for line in lines] == list(map(sha256, models))
    assert [line["updates"] for line in lines] == [{"a": [x["sha256"]]} for x in trained]
    assert {x["run"] for x in lines + trained} == {report_of("out")["run"]["id"]}
    assert [x["asked"]["config"] for x in trained] == [{"target": 1}] * 2 + [{"target": 2}]
    assert [x["asked"]["model_sha256"] for x in trained[1:]] == list(map(sha256, models[:2]))
    assert "/srv/a" not in Path("a.jsonl").read_text()


def test_the_report_says_which_code_settings_and_sites_made_which_model():
    said, first = command("report", "out", "--audit=a.jsonl"), history("out")[0]
    for words in [
        f"from round 1: sepsis, version 1, digest {first['app']['digest']}",
        f"{sha256('study/helper.py')}  helper.py",
        "in round 3, config.target went from 1 to 2",
        "a: in 3 rounds, 3 audited; from round 1 the run's code",
        f"b: in 3 rounds; from round 1 other code than the run's, {first['code']['b'][:16]}",
        f"model.safetensors: round 3, sha256 {sha256('out/model.safetensors')}",
        "it checks against the run\n  matched    its updates of 3 rounds, and 3 models",
    ]:
        assert words in said
    assert "note " not in said
    own = command("report", ".redpoll/a")
    assert first["run"] in own and f"{first['code']['a']}; the site's own" in own
    assert '{"target":2}' in own and "--min-samples 3" in own
    Path("out/model.safetensors").unlink(), Path("out/model.safetensors").write_text("other")
    assert "model.safetensors: the model of NO round" in command("report", "out")


def test_the_report_says_when_a_site_has_kept_code_that_the_run_has_left():
    with Study("store") as study:
        study.site("c", write_app("c"))
        study.play("--clients=c", "--rounds=1", out="stale").ends(0)
        study.play("--clients=c", "--rounds=2", out="stale", app=write_app(step=2)).ends(0)
    code = report_of("stale")["run"]["sites"]["c"]["code"]
    assert [(x["from_round"], x["is_the_runs"]) for x in code] == [(1, True), (2, False)]


def test_a_site_checks_its_audit_against_three_files_of_a_secure_fork():
    flags = ["--clients=x,y,z", "--rounds=3", "--secure", "--keep-every=1"]
    with Study("store") as study:
        for name in "xyz":
            study.site(name, "study/app.py", f"--audit={name}.jsonl")
        study.play(*flags, out="parent").ends(0)
        study.play(*flags, "--fork=parent:1", "--seed=5", out="fork").ends(0)
    Path("record/resume").mkdir(parents=True)
    for name in ("rounds.jsonl", "resume/checkpoint", "resume/ledger"):
        shutil.copy(Path("fork", name), Path("record", name))
    report = report_of("record", "--audit=x.jsonl")
    assert report["audits"][0]["matched_rounds"] == [2, 3]
    assert report["run"]["changes"] == {"2": {"seed": {"from": 0, "to": 5}}}


def without(message, number):
    return lambda lines: [x for x in lines if (x["message"], x.get("round")) != (message, number)]


def with_fields(number, **fields):
    return lambda lines: [x | fields if x["round"] == number else x for x in lines]


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        ("a.jsonl", without("train", 2), "round 2 has the reply"),
        ("a.jsonl", lambda lines: [x | {"run": "other"} for x in lines], "no line about run"),
        ("a.jsonl", lambda lines: [*lines, lines[-1] | {"worker": "b"}], "several workers"),
        ("a.jsonl", lambda lines: [*lines, {"format": 2}], "has version 2: upgrade"),
        ("a.jsonl", lambda lines: [history("out")[0], 7], "is not a line of an audit"),
        ("out/rounds.jsonl", with_fields(2, updates={"a": ["0" * 64]}), "which the audit lacks"),
        ("out/rounds.jsonl", with_fields(2, updates={}), "but not the hash that the audit has"),
        ("out/rounds.jsonl", with_fields(3, code={"a": "0" * 64}), "in round 3 the site has run"),
    ],
)
def test_a_changed_record_does_not_check(path, change, words):
    rewrite(path, change)
    assert words in command("report", "out", "--audit=a.jsonl", status=1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_fields(3, changes={}), "round 3: the site was sent another config.target"),
        (
            with_fields(2, model_sha256="0" * 64),
            "rounds 2, 3: the site was sent a model that is no",
        ),
        (lambda lines: lines[:2], "round 3: the site has also sent updates"),
    ],
)
def test_what_may_have_an_ordinary_cause_is_noted(change, words):
    rewrite("out/rounds.jsonl", change)
    assert words in command("report", "out", "--audit=a.jsonl")


def test_an_audit_that_was_mailed_from_windows_or_torn_still_checks():
    text = Path("a.jsonl").read_text() + '{"format":1,"time":17'
    Path("a.jsonl").write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert report_of("out", "--audit=a.jsonl")["audits"][0]["matched_rounds"] == [1, 2, 3]


def test_a_private_runs_report_tells_of_no_site_and_its_audit_checks_by_the_models():
    with Study("store") as study:
        study.site("north", "study/app.py", "--audit=north.jsonl")
        flags = ["--clients=north", "--rounds=3", "--privacy=noise=1,clip=1"]
        study.play(*flags, out="private").ends(0)
    assert "north" not in command("report", "private") + json.dumps(report_of("private"))
    assert "north" not in Path("private/rounds.jsonl").read_text()
    report = report_of("private", "--audit=north.jsonl")
    assert report["run"]["code"][0]["digest"] == history("out")[0]["app"]["digest"]
    assert (report["audits"][0]["matched_rounds"], report["audits"][0]["matched_models"]) == ([], 2)


def test_a_run_of_the_first_release_has_a_report():
    shutil.copytree(ROOT / "tests/samples/v1-caeea8e/study/out", "old")
    found = report_of("old")["run"]
    assert (found["code"], found["models"]) == ([], {}) and found["sites"]


def test_the_final_model_is_checked_when_a_private_runs_hook_sends_none_of_the_history():
    write_app(
        app=APP + "    app.round(lambda m, server: server.train({'w': m['w'] + 1}).aggregate())\n",
        folder="hooked",
    )
    with Study("store") as study:
        study.site("x", "hooked/app.py", "--audit=x.jsonl", "--save-model=x.safetensors")
        study.site("y", "hooked/app.py", "--audit=y.jsonl")
        flags = ["--clients=x,y", "--rounds=2", "--privacy=noise=5,clip=1"]
        study.play(*flags, app="hooked/app.py", out="private").ends(0)
    said = command("report", "private", "--audit=x.jsonl")
    assert "it checks against the run\n  matched    1 model that it was sent" in said
    assert "no hash in common" in command("report", "private", "--audit=y.jsonl")
    other = {"asked": {"model_sha256": "0" * 64}}
    rewrite("x.jsonl", lambda lines: [x | other if x["message"] == "end" else x for x in lines])
    assert "given at the end" in command("report", "private", "--audit=x.jsonl", status=1)
