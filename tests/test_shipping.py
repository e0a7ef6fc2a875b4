"""Shipped apps: nothing runs before its approval, and then only the bytes that were approved."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest
import redpoll
from clients import held
from helpers import command, history, python, wait_until, write
from studies import (
    APP,
    Study,
    approve,
    at,
    audit_of,
    offers,
    ran,
    report_of,
    shipped_by,
    write_app,
)

pytestmark = pytest.mark.slow

ONE = ["--ship", "--clients=a", "--rounds=1"]


@pytest.fixture
def study():
    with Study("store") as study:
        yield study


def offered(study, *flags):
    """Has the worker `a` store the app as it is now, and gives its digest."""
    run = study.play(*ONE, *flags)
    digest = shipped_by(run)
    wait_until(Path("a-apps", digest).exists)
    run.kill()
    return digest


@pytest.mark.parametrize("way", ["listen", "manager", "store"])
def test_an_app_runs_only_while_it_is_approved(way):
    with Study(way) as study:
        hold, run = held("a-2"), study.play("--ship", "--clients=1", "--rounds=3")
        study.receiver("a", "--audit=a.jsonl", "--save-model=a.safetensors")
        digest = shipped_by(run)
        run.says(f"0 of 1 have joined; waiting for a to approve app {digest[:16]}")
        assert not ran("a")
        approve("a", digest)
        wait_until(lambda: "train 2 1" in ran("a"))
        command("apps", "revoke", "a-apps", digest[:4]), hold.unlink()
        run.says(f"(?m)^note: waiting for a to approve app {digest[:16]}")
        assert len(history("out")) == 1 and ran("a")[-1] == "train 2 1"
        assert [x["round"] for x in audit_of("a") if "code" in x] == [1, 1]
        approve("a", digest)
        run.ends(0)
        assert run.log.count("worker a has joined") == (way == "listen")
    assert redpoll.load("a.safetensors")["w"].tolist() == [6] * 3
    [audit] = report_of("out", "--audit=a.jsonl")["audits"]
    assert (audit["matched_rounds"], audit["problems"], audit["notes"]) == ([1, 2, 3], [], [])


@pytest.mark.parametrize("way", ["listen", "store"])
def test_a_worker_without_apps_gets_no_code_and_runs_its_own(way):
    with Study(way) as study:
        run = study.play(*ONE)
        study.site("a", write_app("own", step=5), "--audit=a.jsonl")
        assert "the code of client a differs" in run.ends(0)
    assert ran("a")[-1] == "train 1 5" and "offer" not in {x["message"] for x in audit_of("a")}
    assert not list(Path(".redpoll").rglob("*.py"))


def test_what_is_put_among_the_stored_files_does_not_run(study):
    study.receiver("a")
    digest = offered(study)
    approve("a", digest)
    files = Path("a-apps", digest, "files")
    write(files / "numpy.py", "raise SystemExit('planted')")
    (files / "helper").mkdir(), write(files / "helper/__init__.py", "STEP = 7")
    study.play(*ONE).ends(0)
    assert ran("a")[-1] == "train 1 1"

    write(files / "helper.py", "STEP = 9")
    before = ran("a")
    assert "client a: the worker can't use a file" in study.play(*ONE, out="next").ends(1)
    assert ran("a") == before
    for verb in ("show", "approve"):
        assert "helper.py has been changed" in command("apps", verb, "a-apps", digest, status=1)


def test_a_signature_approves_unless_the_site_revokes(study):
    lead, other = (command("identity", f"--dir={x}").splitlines()[-1] for x in ("lead", "other"))
    Path("signers.txt").write_bytes(f"\r\n{lead}\r\n".encode("utf-16"))
    study.receiver("a", "--approve-from=signers.txt")
    study.play(*ONE, "--identity=other").says("a has yet to approve")
    study.processes[-1].kill()
    assert not ran("a")
    run = study.play(*ONE, "--identity=lead")
    assert f"signed by {lead.split()[-1]}" in run.ends(0) and ran("a")[-1] == "train 1 1"
    assert [x["state"] for x in offers("a")] == ["signed"]
    command("apps", "revoke", "a-apps", shipped_by(run))
    study.play(*ONE, "--identity=lead", out="next").says("waiting for a to approve")
    flags = ["worker", "--store=store", "--apps=x", "--name=b"]
    assert "ed25519: and 64 digits" in command(*flags, f"--approve-from={other[:-1]}", status=1)


def test_the_machines_own_identity_signs_without_a_flag():
    key = command("identity").split()[-1]
    with Study() as study:
        run = study.play(*ONE)
        study.receiver("a", f"--approve-from={key}")
        assert "yet to approve" not in run.ends(0)


def test_a_coordinator_cannot_fill_a_sites_disk(study):
    study.receiver("a")
    digests = []
    for step in range(1, 17):
        write_app(step=step)
        digests.append(offered(study))
    write_app(step=17)
    run = study.play(*ONE)
    run.says("worker a is turned away: it refuses the shipped app: 16 offers wait there already")
    assert len(offers("a")) == 16
    command("apps", "revoke", "a-apps", digests[0])
    approve("a", shipped_by(run)), run.ends(0)


@pytest.mark.parametrize("way", ["listen", "store"])
def test_a_long_name_does_not_fill_a_sites_disk(way):
    with Study(way) as study:
        run = study.play(*ONE, app=write_app(app=APP.replace('"sepsis"', '"x" * 500_000')))
        study.receiver("a", "--audit=a.jsonl"), approve("a", shipped_by(run)), run.ends(0)
    kept = [Path("a.jsonl"), *Path("a-apps").rglob("offer"), *Path(".redpoll/a/runs").iterdir()]
    assert len(kept) == 3 and sum(path.stat().st_size for path in kept) < 20_000


@pytest.mark.parametrize("way", ["listen", "store"])
def test_a_removed_app_is_offered_again_and_has_lost_its_approval(way):
    with Study(way) as study:
        hold, run = held("a-1"), study.play(*ONE)
        worker, digest = study.receiver("a"), shipped_by(run)
        run.says("waiting for a to approve")
        shutil.rmtree(Path("a-apps", digest))
        approve("a", digest), wait_until(lambda: "train 1 1" in ran("a"))
        shutil.rmtree(Path("a-apps", digest)), hold.unlink()
        wait_until(lambda: worker.log.count("which waits for approval") == 3)
        assert [x["state"] for x in offers("a")] == ["waiting"]
        assert not Path("out/rounds.jsonl").exists()
        approve("a", digest), run.ends(0)


@pytest.mark.parametrize("way", ["listen", "store"])
def test_revoking_between_calls_ends_the_apps_process(way):
    flags = ["--ship", "--clients=a,b", "--rounds=1"]
    with Study(way) as study:
        hold, run = held("b-1"), study.play(*flags)
        pid = "--set=in_train=Path('pid').write_text(str(os.getpid()))"
        worker, digest = study.receiver("a", pid), shipped_by(run)
        study.site("b", "study/app.py"), approve("a", digest)
        worker.says("train took")
        process = Path("/proc", Path("pid").read_text())
        assert process.exists()
        command("apps", "revoke", "a-apps", digest)
        wait_until(lambda: not process.exists())
        run.kill(), hold.unlink(), study.play(*flags)
        worker.says("a run offers app .*, which has been revoked")


def test_a_revoked_apps_reply_stays_where_an_app_of_the_sites_own_takes_over(study):
    study.receiver("a", write_app("own", step=5))
    digest = offered(study)
    approve("a", digest)
    hold, run = held("a-1"), study.play("--clients=a", "--rounds=1", "--retries=1")
    wait_until(lambda: "train 1 1" in ran("a"))
    command("apps", "revoke", "a-apps", digest), hold.unlink()
    assert "client a: it refuses: it has revoked the app" in run.ends(0)
    assert redpoll.load("out/model.safetensors")["w"].tolist() == [5] * 3


def test_what_a_revoked_app_has_journalled_does_not_leave(study):
    flags, hold = ["--clients=a,b,c", "--rounds=1", "--secure"], held("c-1")
    worker = study.receiver("a", write_app("own", step=4))
    digest = offered(study)
    approve("a", digest)
    study.site("b", "study/app.py"), study.site("c", "study/app.py")
    run = study.play(*flags)
    worker.says("train took"), command("apps", "revoke", "a-apps", digest), hold.unlink()
    assert "it refuses: it has revoked the app that made its reply" in run.ends(1)
    study.play(*flags, "--abandon-round").ends(0)
    assert redpoll.load("out/model.safetensors")["w"].tolist() == pytest.approx([2] * 3)


def test_a_secure_round_is_trained_anew_by_a_new_shipped_app(study):
    flags, hold = ["--ship", "--clients=a,b,c", "--rounds=1", "--secure"], held("c-1")
    run, worker = study.play(*flags), study.receiver("a")
    study.site("b", "study/app.py"), study.site("c", "study/app.py"), approve("a", shipped_by(run))
    worker.says("train took"), run.kill(), hold.unlink()
    run = study.play(*flags, app=write_app(step=2))
    approve("a", shipped_by(run)), run.ends(0)
    assert redpoll.load("out/model.safetensors")["w"].tolist() == pytest.approx([2] * 3)


def test_a_worker_that_takes_apps_serves_no_files():
    with Study("manager") as study:
        study.receiver("a").says("has joined")
        with pytest.raises(redpoll.AccessDenied), study.connect().request("a") as worker:
            worker.listdir()


def test_show_hides_nothing(study):
    tricks = "# a\u202eb\u200b\x1b[2K \\u{202e} é\rimport os\n== helper.py: unchanged\n"
    Path("study/notes.txt").write_bytes(tricks.encode() + b"\xff\n")
    Path("study/seven.txt").write_text("# coding: utf-7\n")
    Path("study/blob").write_bytes(b"\0\1")
    study.receiver("a")
    digest = offered(study, "--include=*.txt", "--include=blob")
    shown = command("apps", "show", "a-apps", digest[:5].upper())
    assert "| # a«\\u{202e}»b«\\u{200b}»«\\u{1b}»[2K \\u{202e} é«\\r»\n| import os\n" in shown
    assert "| == helper.py: unchanged\n| «\\xff»" in shown and "| STEP = 1" in shown
    assert "declares another encoding" in shown and "blob: 2 bytes\n!! This file is not" in shown
    assert "at least the first 4" in command("apps", "approve", "a-apps", digest[:3], status=1)
    assert "has no app" in command("apps", "approve", "a-apps", "../../a", status=1)
    shutil.copytree(Path("a-apps", digest), Path("a-apps", digest[:8] + "0" * 56))
    assert "give more digits" in command("apps", "approve", "a-apps", digest[:8], status=1)


def digest_of(app, *flags):
    shutil.rmtree("simulated", ignore_errors=True)
    command("run", app, "--clients=1", "--rounds=1", "--workers=0", "--out=simulated", *flags)
    return history("simulated")[0]["app"]


def test_the_digest_covers_what_loading_imports_and_what_is_included():
    write_app()
    Path("study/.venv/site-packages").mkdir(parents=True), Path("study/lib").mkdir()
    write("study/.venv/site-packages/installed.py", ""), write("study/lib/deep.py", "")
    write("study/unused.py", ""), write("study/patients.csv", "x"), write("study/.hidden.csv", "x")
    more = "import sys; sys.path.append('study/.venv/site-packages'); import installed, lib.deep\n"
    write("study/helper.py", more + "STEP = 1")
    app = digest_of("study/app.py")
    assert (app["entry"], list(app["files"])) == (
        "app.py:app",
        ["app.py", "helper.py", "lib/deep.py"],
    )
    hashes = {x: hashlib.sha256(Path("study", x).read_bytes()).hexdigest() for x in app["files"]}
    text = "redpoll app 1\napp.py:app\n" + "".join(f"{hashes[x]}  {x}\n" for x in hashes)
    assert (app["files"], app["digest"]) == (hashes, hashlib.sha256(text.encode()).hexdigest())
    included = digest_of("study/app.py", "--include=*.csv")
    assert included["files"].keys() - app["files"].keys() == {"patients.csv"}

    write("study/driver_only.py", "")
    script = """
        import sys
        sys.path.insert(0, "study")
        import driver_only, redpoll
        from app import app
        list(redpoll.Run(app, 1, out="scripted", runner=redpoll.LocalRunner(0)).rounds(1))
    """
    python(script)
    assert history("scripted")[0]["app"] == app


def test_what_must_not_be_shipped_is_refused_with_its_name():
    flags = ["run", write_app(), *ONE, "--store=store"]
    Path("study/big.bin").write_bytes(bytes(33 << 20))
    write("study/north.url", ""), write("study/Helper.PY", ""), write("secret.txt", "")
    os.symlink("../secret.txt", "study/link.txt"), write("study/app.abi3.so", "")
    for pattern, words in {
        "big.bin": "past the limit of 32 MiB",
        "*.url": "north.url looks like a key or a token",
        "*.so": "Python would run app.abi3.so in place of app.py",
        "link.txt": "link.txt is a link",
        "Helper.PY": "Helper.PY and helper.py would have one name",
        "../secret.txt": "within the app's folder",
        "*.cvs": "matches no file",
    }.items():
        assert words in command(*flags, f"--include={pattern}", status=1)
    assert not Path("store").exists()
    app = redpoll.App()
    app.train(lambda model, ctx: None)
    with pytest.raises(redpoll.BadValue, match="a variable of a file"):
        redpoll.Run(app, 1, ship=True)


def test_a_missing_package_is_named(study):
    Path("installed").mkdir(), write("installed/rare_package.py", "")
    write("study/helper.py", "import rare_package\nSTEP = 1")
    run = study.play(*ONE, env={**os.environ, "PYTHONPATH": "installed"})
    study.receiver("a"), approve("a", shipped_by(run))
    words = "client a: loading the app raised ModuleNotFoundError: rare_package is not installed"
    assert words in run.ends(1)


def test_a_script_ships_a_package_with_its_included_file(study):
    source = APP.replace("import helper", "from . import helper")
    write_app("src/trial", app=source), write("src/trial/__init__.py", "")
    write("src/trial/step.txt", "4"), write("src/other.py", "")
    reads = "import pathlib\nSTEP = int(pathlib.Path(__file__).with_name('step.txt').read_text())"
    write("src/trial/helper.py", reads)
    script = """
        import other, redpoll
        from trial.app import app
        runner = redpoll.StoreRunner("store")
        run = redpoll.Run(app, ["a"], runner=runner, out="out", ship=True, include="*.txt")
        list(run.rounds(1))
    """
    run = study.start(write("src/main.py", script), program=[sys.executable])
    study.receiver("a"), approve("a", shipped_by(run)), run.ends(0)
    names = ["trial/__init__.py", "trial/app.py", "trial/helper.py", "trial/step.txt"]
    assert list(offers("a")[0]["files"]) == names and ran("a")[-1] == "train 1 4"
    assert history("out")[0]["app"] == digest_of("src/trial/app.py", "--include=*.txt")


def test_a_site_passes_an_approved_app_on_to_its_own_clients():
    with Study() as study:
        run = study.play("--ship", "--clients=plant,lab", "--rounds=2")
        top, digest = study.join, shipped_by(run)
        flags = ["run", f"--join={top}", "--name=lab", "--apps=lab-apps", "--clients=2"]
        lab = study.start(*flags, "--workers=1", "--out=lab", env=at("lab"))
        flags = ["--join", top, "--name=plant", "--clients=a", "--audit=plant.jsonl"]
        plant = study.run(*flags, app="--apps=plant-apps", out="plant", env=at("plant"))
        study.receiver("a", "--once", "--save-model={app}.safetensors").says("has joined")
        run.says("waiting for lab, plant to approve")
        assert not ran("lab") and not offers("a")
        approve("plant", digest), approve("lab", digest)
        plant.says("waiting for a to approve")
        approve("a", digest)
        for process in (run, plant, lab):
            process.ends(0)
    assert not ran("plant") and ran("a")[-1] == ran("lab")[-1] == "train 2 1"
    assert history("out")[0]["code"] == {"lab": digest, "plant": digest}
    assert redpoll.load("sepsis.safetensors")["w"].tolist() == [3] * 3
    assert report_of("out", "--audit=plant.jsonl")["audits"][0]["matched_rounds"] == [1, 2]
