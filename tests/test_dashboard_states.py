"""What the dashboard says of a run's state, of its sites, and of its own connection."""

import fcntl
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import redpoll
from browser import address, get, opened
from clients import APP, began, held
from dashboards import chart, run_row, serve, simulate
from fleets import Fleet
from helpers import REDPOLL, ROOT, history, write, write_history
from playwright.sync_api import expect
from studies import Study, approve, shipped_by


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


def status_of(out):
    return json.loads(Path(out, "status.json").read_text())


def overviews(url):
    return {run["name"]: run for run in json.loads(get(url + "api/runs")[1])["runs"]}


@pytest.mark.slow
def test_how_each_run_has_ended(fleet, browser):
    simulate("finished")
    simulate("patient", "--keep-best=train.x:max", "--patience=1", rounds=200)
    simulate(
        "unready", "--config=in_setup=if not ctx.is_coordinator: import no_such_package", status=1
    )
    deed = "--config=in_train=ctx.round == 7 and ctx.client == '1' and dict()['no data']"
    simulate("failed", deed, rounds=200, status=1)
    shutil.copytree(ROOT / "tests/samples/v1/run", "runs/older")
    hold = held("b-7")
    for name, sent in [("killed", signal.SIGKILL), ("stopped", signal.SIGINT)]:
        run = fleet.start("run", "app.py", "--clients=a,b", "--rounds=200", f"--out=runs/{name}")
        began("b-7"), Path("b-7.began").unlink(), run.popen.send_signal(sent), run.popen.wait(60)
    with opened(browser, serve(fleet)) as page:
        for name, state, words in [
            ("finished", "finished", "round 3 of 3"),
            ("patient", "finished", "round 2 of 200.*patience has stopped the run"),
            ("unready", "failed", "round 0 of 3.*No module named 'no_such_package'"),
            ("failed", "failed", "round 6 of 200.*round 7 failed: 5 of 6 .*1KeyError: 'no data'"),
            ("killed", "killed", "round 6 of 200.*ended without a word"),
            ("stopped", "stopped", "round 6 of 200"),
            ("older", "unknown", r"round \d"),
        ]:
            expect(run_row(page, name).locator(".tag")).to_have_text(state)
            expect(run_row(page, name)).to_contain_text(re.compile(words, re.S))
        record = status_of("runs/failed")
        assert (record["state"], record["last_round"]) == ("failed", 200)
        assert "KeyError" in record["failures"]["1"] and "round 7 failed" in record["cause"]

        hold.unlink(), simulate("failed", rounds=8)
        expect(run_row(page, "failed")).to_contain_text("finishedround 8 of 8")
        expect(run_row(page, "failed")).not_to_contain_text("KeyError")


def test_a_python_loop_records_its_end_too():
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 1))
    run = redpoll.Run(app, 2, model=np.zeros(1), out="out", runner=redpoll.LocalRunner(0))
    for _ in run.rounds(5):
        assert status_of("out")["state"] == "running"
        break
    assert (status_of("out")["state"], status_of("out")["last_round"]) == ("stopped", 5)
    list(run.rounds(3))
    assert (status_of("out")["state"], status_of("out")["last_round"]) == ("finished", 3)


def test_a_failed_export_or_init_is_recorded():
    app, broken = redpoll.App(), [True]
    app.train(lambda model, ctx: (model, 1))
    app.query(lambda *_: 1, name="one")
    app.export(lambda model, folder, ctx: Path(folder, "x").write_text(str(1 / (not broken))))
    settings = {"runner": redpoll.LocalRunner(0)}
    run = redpoll.Run(app, 2, model=np.zeros(1), out="out", **settings)
    with pytest.raises(ZeroDivisionError):
        list(run.rounds(2))
    assert status_of("out")["state"] == "failed" and "export failed" in status_of("out")["cause"]
    broken.clear(), list(run.rounds(2))
    assert (status_of("out")["state"], status_of("out")["cause"]) == ("finished", None)

    app.init(lambda ctx: np.full(1, np.nan * ctx.server.ask("one").sum()))
    with pytest.raises(redpoll.BadValue, match="NaN"):
        redpoll.Run(app, 2, out="other", **settings)
    assert status_of("other")["state"] == "failed" and "NaN" in status_of("other")["cause"]


@pytest.mark.parametrize("retries", ["0", "inf"])
@pytest.mark.slow
def test_all_clients_that_have_failed_are_counted(fleet, browser, retries):
    flags = ["--clients=300", "--rounds=1", f"--retries={retries}", "--config=in_train=1 / 0"]
    fleet.start("run", "app.py", *flags)
    with opened(browser, serve(fleet)) as page:
        expect(page.locator(".run")).to_contain_text("And 290 more clients.")


def test_a_killed_run_is_killed_although_its_fork_lives(fleet):
    script = (
        APP
        + """
    @app.test
    def test(model, ctx):
        if (child := os.fork()) == 0:
            time.sleep(120), os._exit(0)
        Path("fork.began").write_text(str(child)), time.sleep(120)
"""
    )
    write("app.py", script)
    run, url = fleet.start("run", "app.py", "--clients=1", "--rounds=1"), serve(fleet)
    fleet.callback(os.kill, began("fork"), signal.SIGKILL)
    assert overviews(url)["app"]["state"] == "running"
    run.kill()
    assert overviews(url)["app"]["state"] == "killed"


@pytest.mark.slow
def test_the_fleet_is_withheld_from_a_user_who_cannot_tell_that_a_private_run_runs(fleet):
    fleet.start_manager().worker("north"), held("north-1")
    flags = ["--clients=north", "--rounds=1", "--privacy=noise=5,clip=1"]
    fleet.start("run", "app.py", "--manager", fleet.admin, *flags), began("north-1")
    os.chmod("runs/app/resume", 0), fleet.callback(os.chmod, "runs/app/resume", 0o700)
    # In a user namespace that maps nobody, even root has only the rights of a file's mode.
    flags = ["--listen=127.0.0.1:0", "--manager", fleet.admin]
    url = address(fleet.start("dashboard", *flags, program=["unshare", "--user", *REDPOLL]))
    assert overviews(url)["app"]["state"] == "unknown"
    assert json.loads(get(url + "api/fleet")[1]) == {"is_withheld": True}


def test_the_samples_of_the_status_are_read(fleet, browser):
    shutil.copytree(ROOT / "tests/samples/status-v1/failed", "runs/failed")
    shutil.copytree("runs/failed", "runs/later"), shutil.copytree("runs/failed", "runs/live")
    Path("runs/later/status.json").write_text(json.dumps(status_of("runs/failed") | {"format": 2}))
    Path("runs/live/resume/scratch").mkdir(parents=True)
    path = shutil.copy(ROOT / "tests/samples/status-v1/live", "runs/live/resume/scratch/status")
    with open(path) as locked, opened(browser, serve(fleet)) as page:
        fcntl.flock(locked, fcntl.LOCK_EX)
        expect(run_row(page, "failed")).to_contain_text(re.compile("round 1 of 5.*b.*no data"))
        expect(page.locator("#settings")).to_contain_text("config.lr 0.1")
        expect(run_row(page, "later").locator(".tag")).to_have_text("unknown")
        expect(run_row(page, "live")).to_contain_text("round 2: train 1/2; waiting for b")


@pytest.mark.parametrize("mode", [[], ["--asynchronous=every=1,concurrency=1"]], ids=len)
@pytest.mark.slow
def test_a_round_that_is_tried_again_says_because_of_whom(fleet, browser, mode):
    deed = "--config=in_train=ctx.client == 'b' and not Path('mended').exists() and 1 / 0"
    flags = ["--clients=b" if mode else "--clients=a,b", "--retries=inf", "--out=runs/one"]
    fleet.start("run", "app.py", "--rounds=3", deed, *flags, *mode)
    held("b-2")
    with opened(browser, serve(fleet)) as page:
        row = page.locator(".run")
        expect(row).to_contain_text(re.compile(r"tried again Try (\d\d+|[2-9]) has failed"))
        expect(row.locator(".failure")).to_have_text(re.compile("^bZeroDivisionError"))
        Path("mended").touch()
        expect(row).to_contain_text("round 2: train")
        expect(row).not_to_contain_text(re.compile("tried again|ZeroDivision"))


@pytest.mark.slow
def test_a_live_run_and_its_fleet(fleet, browser):
    hold = held("b-2")
    run = fleet.run("--clients=a,b", "--rounds=3", "--dashboard=127.0.0.1:0")
    with opened(browser, address(run)) as page:
        expect(page.locator(".run")).to_contain_text("waiting for a, b to join")
        fleet.worker("a", "--kind=pi4", "--hardware=vulkan:0"), fleet.worker("b"), began("b-2")
        expect(page.locator(".run")).to_contain_text("round 2: train 1/2; waiting for b")
        expect(page.locator(".run")).to_contain_text("runninground 1 of 3")
        expect(page.locator("#workers")).to_contain_text("api4freecpu:0, vulkan:0")
        expect(page.locator("#leases")).to_contain_text("ba run of")
        fleet.start("run", "app.py", "--manager", fleet.admin, "--clients=b", "--rounds=1")
        expect(page.locator("#queue")).to_contain_text("the one worker with the name b is leased")
        fleet.processes[-1].kill(), hold.unlink()
        run.ends(0)
        expect(page.locator("#trouble")).to_contain_text("The run has finished")
        expect(page.locator("#round-summary")).to_contain_text("Round 3:")
        expect(page.locator(".run .tag")).to_have_text("finished")
        expect(page.locator(".error")).to_have_count(0)


@pytest.mark.parametrize("roster", ["a,b,c", "3", "3+"])
@pytest.mark.slow
def test_sites_that_have_not_approved_or_refuse_the_terms(browser, roster):
    with Study() as study:
        flags = ["--ship", "--rounds=1", "--retries=inf", "--dashboard=127.0.0.1:0"]
        run = study.play(f"--clients={roster}", *flags)
        digest = shipped_by(run)
        study.receiver("a"), study.receiver("b")
        study.site("c", "study/app.py", "--budget=epsilon=1,unit=client")
        with opened(browser, address(run)) as page:
            obstacles = page.locator(".obstacle")
            unapproved = f"not approved (it has not approved app {digest[:8]}"
            expect(obstacles).to_contain_text([f"a {unapproved}", f"b {unapproved}"])
            approve("a", digest), approve("b", digest)
            expect(obstacles).to_have_text([re.compile("^c refuses the terms .*budget")])


@pytest.mark.slow
def test_a_secure_round_shows_its_phase_and_nothing_of_single_updates(fleet, browser):
    hold = held("c-2")
    run = fleet.run("--clients=a,b,c", "--rounds=2", "--secure", "--dashboard=127.0.0.1:0")
    workers = [fleet.worker(name) for name in "abc"]
    with opened(browser, address(run)) as page:
        row = page.locator(".run")
        expect(row).to_contain_text("secure round 2: train 2/3; waiting for c")
        workers[0].kill(), hold.unlink()
        expect(row).to_contain_text("secure round 2: masking 2/3; waiting for a")
        expect(page.locator("#clients .client")).to_have_count(3)
        expect(page.locator("#round")).to_contain_text("A secure sum has no distances")
        assert [call[0] for call in history("out")[0]["timeline"]["a"][:3]] == [
            "train",
            "mask",
            "open",
        ]
        assert not "".join(page.locator("#clients .distance").all_text_contents())
        line = page.request.get(address(run) + "api/round?run=out&round=1").json()["line"]
        assert (
            line["client_metrics"] == line["distances"] == {} and "train.calls" in line["metrics"]
        )


@pytest.mark.slow
def test_a_private_run_shows_its_budget_and_nothing_of_its_clients(fleet, browser):
    names, hold = ["north", "south", "west"], held("south-3")
    deed = "--config=in_train=ctx.client == 'west' and 1 / 0"
    flags = [f"--clients={','.join(names)}", "--privacy=epsilon=8,clip=1,rounds=4", deed]
    fleet.start_manager()
    run = fleet.start("run", "app.py", "--manager", fleet.admin, *flags, "--rounds=9")
    [fleet.worker(name) for name in names], began("south-3")
    url = serve(fleet, "--manager", fleet.admin)

    def withheld_but_served():
        paths = ["api/runs", "api/fleet", "api/curves?run=app", "api/round?run=app&round=2"]
        served = [get(url + path)[1] for path in [*paths, "metrics"]]
        served.append(Path("runs/app/status.json").read_text())
        return re.findall(
            r"north|south|west\b(?!')|ZeroDiv|seconds|bytes|samples|\b1[6-9]\d{8}\b",
            " ".join(served),
        )

    with opened(browser, url) as page:
        spent = np.ceil(history("runs/app")[-1]["epsilon"] * 1e4) / 1e4
        expect(page.locator(".run")).to_contain_text(f"runninground 2 of 9ε {spent} of 8")
        expect(chart(page, "ε spent").locator(".value b")).to_have_text(str(spent))
        expect(page.locator(".chart")).to_have_count(1)
        expect(page.locator("#fleet")).to_contain_text("Privacy withholds the fleet")
        expect(page.locator("#round-summary")).to_contain_text("withholds the clients")
        expect(page.locator(".client")).to_have_count(0)
        assert not withheld_but_served()
        hold.unlink(), run.ends(1), fleet.manager.kill()
        expect(page.locator(".run")).to_contain_text(
            re.compile("stoppedround 4 of 9.*budget is spent")
        )
        assert not withheld_but_served()


def test_a_private_round_that_fails_is_charged_and_keeps_its_cause(fleet):
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 1))
    app.round(lambda model, server: (server.train(model).aggregate(), [0][server.round - 1])[0])
    settings = {"privacy": redpoll.Privacy(noise=5, clip=1), "runner": redpoll.LocalRunner(0)}
    with pytest.raises(IndexError):
        list(redpoll.Run(app, 3, model=np.zeros(1), out="runs/one", **settings).rounds(5))
    run = overviews(serve(fleet))["one"]
    assert (run["state"], run["cause"], run["round"]) == ("failed", None, 1)
    assert run["epsilon"] == pytest.approx(redpoll.privacy.epsilon(5, 1, 2, 1e-5))


@pytest.mark.slow
def test_old_data_is_marked_as_old_in_sight(fleet, browser):
    held("0-2")
    fleet.start("run", "app.py", "--clients=1", "--rounds=3", "--out=runs/one")
    server = fleet.start("dashboard", "--listen=127.0.0.1:0", "--token-file=token")
    url = f"{address(server)}#token={Path('token').read_text().strip()}"
    with opened(browser, url, viewport={"width": 400, "height": 600}) as page:

        def is_marked(words):
            expect(page.locator("#trouble")).to_contain_text(f"{words} This is old: it is what")
            expect(page.locator("#trouble")).to_be_in_viewport()
            before = "it => getComputedStyle(it, '::before').content"
            assert page.locator(".tag.running").evaluate(before) == '"was "'
            expect(page.locator("#clients .client")).to_have_count(1)

        page.locator("#clients .client").scroll_into_view_if_needed()
        server.popen.send_signal(signal.SIGSTOP), is_marked("does not answer.")
        server.popen.send_signal(signal.SIGCONT)
        expect(page.locator(".old")).to_have_count(0)
        server.kill(), is_marked("does not answer.")
        os.remove("token")
        fleet.start("dashboard", f"--listen={url.split('/')[2]}", "--token-file=token")
        is_marked("The token is wrong.")


def test_a_replaced_or_damaged_run_shows_its_own_clients_or_none(fleet, browser):
    def write_run(name, client, rounds):
        shutil.rmtree(f"runs/{name}", ignore_errors=True)
        line = {"clients": [client], "metrics": {"train.x": len(client)}}
        return write_history(f"runs/{name}", [line] * rounds)

    write_run("good", "first", 3)
    lines = write_run("holed", "hidden", 3).read_text().splitlines(keepends=True)
    Path("runs/holed/rounds.jsonl").write_text("".join([lines[0], "[[[\n", lines[2]]))
    write_run("torn", "hidden", 3).write_text("".join([*lines, "[[[\n"]))
    with opened(browser, serve(fleet) + "?run=good&run=holed&run=torn&of=good&round=2") as page:
        clients, line = page.locator("#clients .client"), chart(page, "train.x").locator(".value")
        expect(clients).to_have_text(["first"])
        for client, rounds in [("second", 3), ("the third", 5)]:
            file = write_run("good", client, rounds)
            (
                expect(clients).to_have_text([client]),
                expect(line).to_have_text([f"good {len(client)}"]),
            )

        # A backup of round 1 is restored, and the run goes on to other rounds. An editor saves it.
        restored = file.read_text().splitlines(keepends=True)[:1]
        restored += write_run("good", "again", 7).read_text().splitlines(keepends=True)[1:]
        file.write_text("".join(restored), encoding="utf-8-sig", newline="\r\n")
        expect(clients).to_have_text(["again"]), expect(line).to_have_text(["good 5"])

        for name in ("holed", "torn"):
            page.locator("#round-run").select_option(name)
            expect(page.locator("#round-summary")).to_contain_text("is damaged")
            expect(clients).to_have_count(0)
            expect(run_row(page, name).locator(".tag")).to_have_text("damaged")
