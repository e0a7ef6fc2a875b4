"""A study at three sites, from its invitations to its report, as the docs tell it."""

import hashlib
import re
import shutil
import socket
from pathlib import Path

import pytest
import redpoll
from clients import held
from helpers import ROOT, bits, command, history, wait_until
from private_runs import write_peers
from studies import Study, approve, at, offers, ran, report_of, rows_of, shipped_by, write_app

SITES = ["north", "south", "east"]


def write_settings(name):
    """The file that the docs give a site, as Notepad saves it."""
    [text] = re.findall(r"^```toml\n(.*?)^```", (ROOT / "docs/sites.md").read_text(), re.M | re.S)
    for key, value in {
        "name": f'"{name}"',
        "join": '"out/join.url"',
        "dir": f'".redpoll/{name}"',
        "apps": f'"{name}-apps"',
        "audit": f'"{name}.jsonl"',
        "save-model": f'"{name}/{{app}}-{{round}}.safetensors"',
        "allow-config": '["target"]',
    }.items():
        text, count = re.subn(rf"(?m)^{key} = .*", f"{key} = {value}", text)
        assert count == 1
    Path(f"{name}.toml").write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    Path(name).mkdir()


@pytest.mark.slow
def test_a_study_at_three_sites():
    flags = ["--ship", f"--clients={','.join(SITES)}", "--secure", "--rounds=20", "--patience=2"]
    flags += ["--keep-best=evaluate.error:min", "--deliver=best", "--config=target=12"]
    with Study() as study:
        write_peers(SITES)
        run = study.play(*flags)
        for name in SITES:
            write_settings(name)
            study.start("worker", f"--settings={name}.toml", env=at(name))

        # The app is shipped. Two sites approve it, and the run names the third.
        first = shipped_by(run)
        run.says(r"app.py \(\d+ bytes\)\n  helper.py \(10 bytes\)\n(?!  )")
        approve("north", first), approve("south", first)
        run.says(f"waiting for east to approve app {first[:16]}")
        assert not ran("east") and not Path("out/rounds.jsonl").exists()
        run.kill()

        # A changed helper waits for a new approval, also where the last was given.
        write_app(step=2)
        run = study.play(*flags, "--config=export_to=lead")
        second = shipped_by(run)
        run.says(f"waiting for east, north, south to approve app {second[:16]}")
        wait_until(lambda: all(len(offers(name)) == 2 for name in SITES))
        assert [x["state"] for x in offers("north")] == ["approved", "waiting"]
        shown = command("apps", "show", "north-apps", second[:6])
        assert "- STEP = 1" in shown and "+ STEP = 2" in shown and "app.py: unchanged" in shown
        assert not any(line.endswith(" 2") for name in SITES for line in ran(name))

        # A forbidden config key is refused, before any site's setup has seen it.
        setups = [ran(name).count("setup") for name in SITES]
        for name in SITES:
            approve(name, second)
        refusal = "it refuses: the config has export_to, and its --allow-config allows only target"
        # The first refusal puts the quorum out of reach, so the run may not hear the others.
        assert re.search(f"(north|south|east).*: {refusal}", run.ends(1))
        assert [ran(name).count("setup") for name in SITES] == setups
        ready = rows_of(study.play(*flags, "--check").ends(0))
        assert ready == dict.fromkeys(SITES, "yes yes yes yes")

        # The secure run is killed, resumed and stopped by patience.
        hold, run = held("east-3"), study.play(*flags)
        wait_until(lambda: all("train 3 2" in ran(name) for name in SITES))
        run.kill(), hold.unlink()
        said = study.play(*flags).ends(0)
        assert "patience has stopped the run after round 5: the best is round 3" in said
        errors = [line["metrics"]["evaluate.error"] for line in history("out")]
        assert errors == pytest.approx([10, 6, 0, 8, 18])

    # The best model is delivered.
    best = Path("out/best.safetensors")
    assert redpoll.load(best)["w"].tolist() == [12] * 3
    for name in SITES:
        assert bits(redpoll.load(f"{name}/sepsis-3.safetensors")) == bits(redpoll.load(best))

    # Each site's audit checks against the report.
    report = report_of("out", *(f"--audit={name}.jsonl" for name in SITES))
    found, sha256 = report["run"], hashlib.sha256(best.read_bytes()).hexdigest()
    assert {"name": "best.safetensors", "sha256": sha256, "round": 3} in found["files"]
    [code] = found["code"]
    assert (code["digest"], code["name"]) == (second, "sepsis")
    assert Path("out", code["shipped"], "helper.py").read_text().startswith("STEP = 2")
    assert report["privacy"]["secure"] and found["settings"]["patience"] == 2
    for name, audit in zip(SITES, report["audits"], strict=True):
        code = [{"from_round": 1, "digest": second, "is_the_runs": True}]
        assert found["sites"][name] == {"rounds": 5, "audited_rounds": 5, "code": code}
        assert (audit["site"], audit["problems"]) == (name, [])
        assert (audit["matched_rounds"], audit["matched_models"]) == ([1, 2, 3, 4, 5], 5)
        [served] = [x for x in report_of(f".redpoll/{name}")["runs"] if x["id"] == found["id"]]
        assert served["delivered"]["sha256"] == sha256
        last = served["served"][-1]
        assert (last["app"]["digest"], last["shipped"]) == (second, True)


@pytest.mark.slow
def test_the_coordinator_moves_and_a_fork_keeps_the_sites_urls():
    flags = ["--ship", "--clients=north", "--keep-every=2"]
    with Study() as study:
        run, old_port = study.play(*flags, "--rounds=3"), study.port
        command("token", "issue", "out/admin.url", "north", "--worker=north", "-o", "north.url")
        study.join = "north.url"
        worker = study.receiver("north")
        approve("north", shipped_by(run)), run.ends(0)
        command("backup", "out", "moved"), shutil.rmtree("out"), worker.kill()
        with socket.create_server(("127.0.0.1", old_port)):
            run = study.play(*flags, "--rounds=4", out="moved", app=write_app("elsewhere"))
        study.join = "north.url"
        study.receiver("north", f"--via=127.0.0.1:{study.port}"), run.ends(0)
        study.play(*flags, "--rounds=4", "--fork=moved:2", out="fork").ends(0)
    for out in ("moved", "fork"):
        assert [line["metrics"]["train.calls"] for line in history(out)] == [1, 2, 3, 4]
